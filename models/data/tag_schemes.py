"""From tags such as B-PER and I-PER to entities, in each common scheme."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..errors import InputError

OUTSIDE = "O"
# IOB, IOE, IOBES, BILOU, BMES and BMEWO differ only in how they spell these four roles.
_ROLES = {
    spelling: role
    for role, spellings in {
        "B": "B BEGIN START",
        "I": "I M INSIDE MIDDLE",
        "E": "E L END LAST",
        "S": "S U W SINGLE UNIT",
    }.items()
    for spelling in spellings.split()
}
_PREFIXED = re.compile(r"(?P<role>[A-Za-z]+)[-_.:](?P<kind>.+)")
_SUFFIXED = re.compile(r"(?P<kind>.+)[-_.:](?P<role>[A-Za-z])")
_TWO_WORDS = re.compile(r"[A-Za-z]{2,}_[A-Za-z]{2,}")
_NOUNS, _VERBS = {"N", "NN", "NOUN"}, {"V", "VB", "VV", "VERB"}
_KNOWN = "IO, IOB, IOE, IOBES, BILOU, BMES and BMEWO"


class Entity(NamedTuple):
    kind: str
    first: int  # word
    last: int


class _Tag(NamedTuple):
    role: str  # B, I, E, S or O
    kind: str | None
    in_scheme: bool = True


def entities(tags: Sequence[int], names: Sequence[str]) -> list[Entity]:
    """The entities in a sequence of tags, which are indices into `names`, or -1 for none.

    Where the tags mark no entities, as with parts of speech, each word stands alone.
    """
    parts = _scheme(tuple(names)) or [_Tag("S", name) for name in names]
    found: list[Entity] = []
    open_kind = None
    for index, tag in enumerate(tags):
        role, kind, _ = parts[tag] if tag >= 0 else _Tag(OUTSIDE, None)
        if kind is not None and kind == open_kind and role in "IE":
            found[-1] = found[-1]._replace(last=index)
        elif kind is not None:
            found.append(Entity(kind, index, index))
        open_kind = kind if role in "BI" else None
    return found


def marks_entities(names: Sequence[str]) -> bool:
    """Whether the tags say where entities begin and end. Bare numbers do not."""
    return _scheme(tuple(names)) is not None


def check_scheme(names: Sequence[str], used: Collection[str]) -> None:
    """Raises if one of the `used` tags has no role in the scheme of `names`."""
    for name, tag in zip(names, _scheme(tuple(names)) or (), strict=False):
        if name in used and not tag.in_scheme:
            raise InputError(
                f"the tag {name!r} fits no tagging scheme beside the others; those known are "
                f"{_KNOWN}, with O outside entities. Rename it, or add --ignore-label {name!r}"
            )


@functools.cache
def _scheme(names: tuple[str, ...]) -> list[_Tag] | None:
    upper = list(map(str.upper, names))
    if len(names) > 1 and set(upper) <= {*"BIMELSUWO"} and {"B", "I"} & set(upper):
        return [_Tag(_ROLES.get(x, x), None if x == OUTSIDE else "") for x in upper]  # no kinds
    # Among parts of speech, O is a pronoun (ARK's tags for tweets) or an onomatopoeia (PKU's).
    are_parts_of_speech = _NOUNS.intersection(upper) and _VERBS.intersection(upper)
    has_outside = OUTSIDE in upper and not are_parts_of_speech
    for pattern in _PREFIXED, _SUFFIXED:
        matches = [pattern.fullmatch(name) for name in names]
        roles = {_ROLES.get(match["role"].upper()) for match in matches if match}
        # LAST_NAME and START_DATE are kinds, where BEGIN_DATE beside INSIDE_DATE is not.
        are_kinds = all(_TWO_WORDS.match(match[0]) for match in matches if match)
        if are_kinds and not roles >= {"B", "I"}:
            continue
        # A part of speech may be spelled S-CONJ, so one known letter alone shows no scheme.
        if "B" in roles or (roles - {None} and (has_outside or None not in (*roles, *matches))):
            return list(map(_marked, names, matches))
    if not has_outside:
        return None
    # Kinds alone (IO), unless a letter before them has a meaning that we do not know.
    return [
        _marked(name, None)._replace(in_scheme=not re.match(r"[A-Za-z][-_].", name))
        for name in names
    ]


def _marked(name: str, match: re.Match[str] | None) -> _Tag:
    if name.upper() in (OUTSIDE, "0"):  # a zero is a common slip
        return _Tag(OUTSIDE, None)
    if match and (role := _ROLES.get(match["role"].upper())):
        return _Tag(role, match["kind"])
    return _Tag("I", name, in_scheme=False)
