"""Examining a claim's photos on every core, without outgrowing the function's memory."""

import io
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from functions.damage_assessment.bundle import Member
from functions.damage_assessment.containers import Parts
from functions.damage_assessment.decoding import TooLarge, decode, memory_to_decode, read_parts
from functions.damage_assessment.findings import Finding
from functions.damage_assessment.measures import Measures, measure

DECODE_BUDGET_BYTES = 700 * 2**20
_KEPT_BYTES = 8 * 2**20  # a larger file is read again, rather than held while it waits its turn


@dataclass(frozen=True)
class Photo:
    name: str
    failure: Finding | None = None
    format: str | None = None
    width: int = 0
    height: int = 0
    picture_size: tuple[int, int] = (0, 0)  # without margins
    taken_at: datetime | None = None
    modified_at: datetime | None = None
    measures: Measures | None = None
    preview: bytes | None = None  # a small JPEG with no metadata


class _Budget:
    """Lets decodes overlap while their memory fits. One that is larger runs alone."""

    def __init__(self) -> None:
        self._used = 0
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(
                lambda: not self._used or self._used + amount <= DECODE_BUDGET_BYTES
            )
            self._used += amount
        try:
            yield
        finally:
            with self._changed:
                self._used -= amount
                self._changed.notify_all()


def examine(members: Sequence[Member], *, previews: bool) -> list[Photo]:
    budget = _Budget()

    def one(member: Member) -> Photo:
        try:
            with budget.holding(3 * member.size):
                parts = read_parts(member)
                memory = memory_to_decode(parts)
                kept = parts if member.size <= _KEPT_BYTES else None
                del parts
            with budget.holding(max(memory, 3 * member.size)):
                return _examine(member, kept or read_parts(member), previews)
        except TooLarge as error:
            return Photo(member.name, Finding("photo_too_large", str(error), member.name))
        except MemoryError:
            raise  # says nothing about the photo
        except Exception:  # decoders raise almost anything for a damaged file
            message = "It is damaged, or is not a JPEG, PNG, WebP or HEIC."
            return Photo(member.name, Finding("photo_unreadable", message, member.name))

    with ThreadPoolExecutor(min(6, os.cpu_count() or 1)) as pool:
        return list(pool.map(one, members))


def _examine(member: Member, parts: Parts, with_preview: bool) -> Photo:
    decoded = decode(parts, "RGB" if with_preview else "L")
    preview = io.BytesIO()
    if with_preview:
        decoded.image.save(preview, "JPEG", quality=85)
    return Photo(
        member.name,
        format=parts.format,
        width=decoded.width,
        height=decoded.height,
        picture_size=decoded.picture_size,
        taken_at=decoded.taken_at,
        modified_at=decoded.modified_at,
        measures=measure(decoded.picture.image.convert("L"), decoded.picture.opacity),
        preview=preview.getvalue() or None,
    )
