"""In the simulation, whose stages ignore logits edits: each pick must have its own position's."""

from array import array


def check_edits(scheduler, mishaps):
    """From now on. The only edit there is a presence penalty, which names the reply's tokens."""
    plan = scheduler.plan

    def checked():
        if (work := plan()) is None:
            return None
        picks, first_row = iter(work.picks), 0
        for request, _, start, stop, num_picks in work.shares:
            for pick in [next(picks) for _ in range(num_picks)]:
                if request.is_edited and pick.token_id is None:
                    position = start + pick.row - first_row + 1
                    reply = request.tokens(request.num_prompt, position)
                    assert {*array("i", pick.logits_edit.token_ids)} == {*reply}
                    mishaps["edited draft"] += position > len(request.token_ids)
            first_row += stop - start
        return work

    scheduler.plan = checked
