"""Following a benchmark whose name has changed though the user never renamed it.

A lambda's title changes with its source, and a sweep's `n=1000.0` is the same point as `n=1000`.
Left as `missing`, such a benchmark could never fail the gate.
"""

import re
from collections import defaultdict
from collections.abc import Collection

from truelap.core.lambdas import UNTITLED, untitled


def renamed(old: Collection[str], new: Collection[str]) -> dict[str, str]:
    """The new name for each old one that is gone, where only one can be meant."""
    gone, added = _unmatched(old, new), _unmatched(new, old)
    pairs = {}
    for key in (key for key in gone if key in added):
        if len(gone[key]) == len(added[key]) == 1:
            pairs[gone[key][0]] = added[key][0]
        elif vague := [name for name in gone[key] if UNTITLED in name]:
            raise ValueError(
                f"the old results' {vague[0]!r} could be {' or '.join(map(repr, added[key]))}; "
                "save the old results again, or give each benchmark a name"
            )
    return pairs


def _unmatched(names: Collection[str], others: Collection[str]) -> dict[str, list[str]]:
    """The names that `others` lacks, grouped by the part of them that does not change."""
    alike = defaultdict(list)
    for name in names:
        if name not in others:
            alike[re.sub(r"(?<=\d)\.0\b", "", untitled(name))].append(name)
    return dict(alike)
