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
from functions.damage_assessment.decoding import Header, TooLarge, decode, read_header
from functions.damage_assessment.findings import Finding
from functions.damage_assessment.measures import Measures, measure

DECODE_BUDGET_BYTES = 700 * 2**20


@dataclass(frozen=True)
class Photo:
    name: str
    failure: Finding | None = None
    format: str | None = None
    width: int = 0
    height: int = 0
    taken_at: datetime | None = None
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
            with budget.holding(2 * member.size):  # some formats read the whole file for this
                header = read_header(member)
            with budget.holding(header.memory):
                return _examine(member, header, previews)
        except TooLarge as error:
            return Photo(member.name, Finding("photo_too_large", str(error), member.name))
        except MemoryError:
            raise  # says nothing about the photo
        except Exception:  # decoders raise almost anything for a damaged file
            message = "It is damaged, or is not a JPEG, PNG, WebP or HEIC."
            return Photo(member.name, Finding("photo_unreadable", message, member.name))

    with ThreadPoolExecutor(min(6, os.cpu_count() or 1)) as pool:
        return list(pool.map(one, members))


def _examine(member: Member, header: Header, with_preview: bool) -> Photo:
    decoded = decode(member, header, "RGB" if with_preview else "L")
    preview = io.BytesIO()
    if with_preview:
        decoded.image.save(preview, "JPEG", quality=85)
    return Photo(
        member.name,
        format=header.format,
        width=decoded.width,
        height=decoded.height,
        taken_at=decoded.taken_at,
        measures=measure(decoded.image.convert("L")),
        preview=preview.getvalue() or None,
    )
