import operator
import secrets


def checked_seed(seed: int | None) -> int:
    """The seed, or a random one for None."""
    if seed is None:
        return secrets.randbits(32)
    if not 0 <= operator.index(seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
    return operator.index(seed)
