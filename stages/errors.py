"""The one exception that users are expected to meet, and the wording that its messages share."""


class StagelineError(Exception):
    """An expected failure. The message is one line, with the value at fault and the remedy."""


def first_line(error: BaseException) -> str:
    """Another library's error, shortened to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__


def truncated(path: object, needed: int) -> StagelineError:
    return StagelineError(
        f"{path} is truncated or damaged: it should hold at least {needed:,} bytes. "
        "Download or copy it again."
    )


def damaged(path: object, reason: str) -> StagelineError:
    return StagelineError(f"{path} is damaged: {reason}. Download or copy it again.")


def unreadable(path: object, error: OSError) -> StagelineError:
    return StagelineError(f"Cannot read {path}: {error.strerror}. Check the path and permissions.")


def describe_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
