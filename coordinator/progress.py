"""How a caller follows start-up."""

from coordinator.results import Status


class Progress:
    """Hears how start-up is going, on the thread that starts. Override what you want to show."""

    def placed(self, status: Status) -> None:
        """The stages have their places, and are about to load."""

    def fetching(self, stage: int, fetched_bytes: int, total_bytes: int) -> None:
        """A stage's node has received this much of the weights that it lacked."""

    def loading(self, stage: int, loaded_bytes: int) -> None:
        """A stage has loaded this much of its `weight_bytes`."""
