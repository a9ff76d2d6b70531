"""Every day that a typed date could mean."""

import re
import warnings
from datetime import date, datetime

from dateutil import parser

# Two defaults that share no field: a date that leaves one out parses differently under each.
_DEFAULTS = (datetime(2001, 1, 1), datetime(2004, 3, 3))
warnings.filterwarnings("ignore", category=parser.UnknownTimezoneWarning)  # it quotes the form


def readings(text: str) -> list[date]:
    """None if it is not a whole date; more than one if day and month could be swapped."""
    text = text.strip()
    if len(text) > 64:
        return []
    if re.match(r"\d{4}\D|\d{8}(\D|$)", text):  # nobody writes year, day, month
        orders = [(False, True)]
    else:
        orders = [(False, False), (True, False)]
        if re.match(r"\d\d[-/.]\d\d[-/.]\d\d(\D|$)", text):
            orders.append((False, True))
    found = set()
    for dayfirst, yearfirst in orders:
        try:
            days = {
                parser.parse(text, default=default, dayfirst=dayfirst, yearfirst=yearfirst).date()
                for default in _DEFAULTS
            }
        except (ValueError, ArithmeticError):
            continue
        if len(days) == 1:
            found |= days
    return sorted(found)
