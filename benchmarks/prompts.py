"""Varied prompts whose replies are mostly new text. Drafts are measured on these."""

PROMPTS = {
    "code": [
        "Write a Python function that merges two sorted lists, with a docstring.",
        "Write a JavaScript function that debounces another function, and show how to use it.",
        "Write an SQL query for the three customers who spent most last year, and explain it.",
        "Write a C function that reverses a singly linked list in place.",
        "Write a bash script that backs up a folder and keeps the seven newest copies.",
        "Write a Python class for a least-recently-used cache.",
    ],
    "chat": [
        "I have two free days in Lisbon in March. What should I do?",
        "Write a story about a lighthouse keeper who finds a letter.",
        "My sourdough comes out flat and dense. What might be wrong?",
        "Write a polite email that asks my landlord to repair the heating.",
        "What are good ways to keep up running through the winter?",
        "Tell me about the history of the printing press.",
    ],
    "reasoning": [
        "A train covers 180 km in 2.5 hours, then 60 km in half an hour. What is its average "
        "speed? Think step by step.",
        "Explain why the sea is salty.",
        "Prove that the sum of two odd numbers is even.",
        "Is it better to rent or to buy a home? Weigh both sides.",
        "A bag has 3 red and 5 blue balls. Two are drawn. How likely are both blue? Show the work.",
        "Why does a heavy object fall no faster than a light one in a vacuum?",
    ],
    "extraction": [
        "List each event with its date and place, as JSON: The museum opened in Ghent on 4 May "
        "1998. A flood closed its east wing in October 2007, and the collection moved to Bruges "
        "until 12 January 2009.",
        "Summarise this for a manager, and say what to do next: The nightly job failed three "
        "times this week. Each time the disk was full, because old logs are never deleted. "
        "Reports reached the sales team four hours late.",
        "Make a table of products, prices and stock from this: We have 14 oak stools at $45, the "
        "pine bench costs $120 and only 3 are left, and the $18 shelves are sold out.",
        "Give the sentiment of this review, and its praise and complaints: The room was spotless "
        "and the staff were kind, but the street was loud and breakfast was cold.",
        "Extract the ingredients and the steps: Melt 50 g of butter, whisk in two eggs and a cup "
        "of milk, fold in 200 g of flour, rest it for an hour and fry thin layers.",
        "Name the symptoms, drugs and doses in this note, and explain each: Cough and mild fever "
        "for five days. Started amoxicillin 500 mg three times daily, with paracetamol as needed.",
    ],
}

COPYING = """Rename `path` to `source`. Reply with the code.

def load_orders(path, currency):
    orders = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            name, amount, unit = line.strip().split(";")
            if unit != currency:
                raise ValueError(f"Line {number} is in {unit}, not {currency}")
            orders.append({"name": name, "amount": float(amount)})
    orders.sort(key=lambda order: order["amount"], reverse=True)
    return orders
"""
