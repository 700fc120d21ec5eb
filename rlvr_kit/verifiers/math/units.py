"""The units that the verifier can tell apart. Any other word after a number is a label, and is ignored."""

import re

Units = tuple[str, ...]

_CURRENCIES = "$ dollar usd 달러|€ euro eur|£ gbp|₩ won krw 원|¥ yen|₹ rupee|¢ cent"
_MEASURES = (
    "% percent 퍼센트|° degree deg 도|celsius °c|fahrenheit °f|radian rad|K kelvin|"
    "mm millimeter millimetre|cm centimeter centimetre 센티미터|m meter metre 미터|"
    "km kilometer kilometre 킬로미터|inch inches in|ft foot feet|yd yard|mi mile|acre|ha hectare|"
    "mg milligram|g gram 그램|kg kilogram 킬로그램|lb pound|oz ounce|ton tonne|"
    "ml milliliter millilitre|L l liter litre 리터|gal gallon|cup|"
    "ms millisecond|s sec second 초|min minute 분|h hr hour 시간|day|week|month|yr year 년|"
    "a.m. a.m am|p.m. p.m pm|N newton|J joule|kj|W watt|kw|kwh|V volt|hz|pa|kpa|mol|Ω ohm|unit"
)
_CANONICAL = {name: row.split()[0] for row in f"{_CURRENCIES}|{_MEASURES}".split("|") for name in row.split()}
_CANONICAL |= {"mph": "mi/h", "kph": "km/h"}
_MAY_BE_NARROWED = {row.split()[0] for row in _CURRENCIES.split("|")} | {"°"}
_LETTERS = "".join(name for name in _CANONICAL if len(name) == 1 and name.isascii() and name.isalpha())
_WORDS = sorted((re.escape(name) for name in _CANONICAL if name not in _LETTERS), key=len, reverse=True)
_ONE = re.compile(
    r"(?:(square|sq\.?|cubic)\s+)?"
    rf"(?!in\s+[\w$]|sec\s*[\w(^])((?i:{'|'.join(_WORDS)})|[{_LETTERS}])(?:(?<=[a-z]{{2}})s)?(?![A-Za-z])"
    r"(?:\s*\^\s*(?:\{([23])\}|([23]))|\s+(squared|cubed))?"
)
UNIT = re.compile(rf"{_ONE.pattern}(?:\s*(?:/|per\s|an?\s|(?<=[°s]))\s*{_ONE.pattern})*")
"""A unit with its power and rates: cm^2, miles per hour, degrees Celsius."""


def canonical(unit: str) -> Units:
    """The same parts for every spelling of a unit: "square feet" and "ft^2" both give ("ft^2",)."""
    parts: list[str] = []
    for before, name, *after in _ONE.findall(unit):
        power = before + "".join(after)
        suffix = "^3" if power.startswith(("cub", "3")) else "^2" if power else ""
        parts += ((_CANONICAL.get(name) or _CANONICAL.get(name.lower(), name)) + suffix).split("/")
    return ("°", parts[-1]) if parts[-1] in ("celsius", "fahrenheit") else tuple(parts)


def compatible(first: Units, second: Units) -> bool:
    """Whether two answers can mean the same unit. "$" fits "$ per day", but "m" does not fit "m/s"."""
    fewer, more = sorted((first, second), key=len)
    return fewer == more or set(fewer) <= _MAY_BE_NARROWED.intersection(more)
