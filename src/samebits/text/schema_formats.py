"""Patterns for the string formats of pydantic and Zod. Each matches only values that the library accepts."""

from samebits.client_json import Json

# llguidance enforces these. Beside a `pattern`, which is how Zod emits them, they need no narrowing.
NATIVE_FORMATS = frozenset(
    {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)
EXACT_FORMATS = frozenset({"hostname", "ipv4", "ipv6", "uuid"})  # Nor do these, even without one.
CHECKSUM_FORMATS = frozenset({"credit_card", "iban"})  # Zod's pattern for these is only part of the check.
FREE_FORMATS = frozenset({"path", "password", "binary"})
# It has lookaheads inside groups, and it accepts every value of the `duration` format.
ZOD_DURATION_PATTERN = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
HTTP_URL_MAX_LENGTH = 2083  # The only mark of pydantic's HttpUrl in its schema.

_HEX = "[0-9a-fA-F]"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    rf"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    rf"|(?:\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
)
_HOUR_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_MINUTE}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_HOUR_MINUTE})"
_COUNT = r"\d{1,5}"
_CLOCK_DURATION = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|\\d{{1,9}}S)"
_DAY_DURATION = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _repeat_groups(max_count: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{max_count - 1}}})?" if max_count else ""


_COMPRESSED_IPV6 = "|".join(f"{_repeat_groups(count)}::{_repeat_groups(7 - count)}" for count in range(8))
_IPV6 = f"(?:(?:{_GROUP}:){{7}}{_GROUP}|{_COMPRESSED_IPV6})"
_IPV4_INTERFACE = rf"{_IPV4}/(?:3[0-2]|[12]?\d)"
_IPV6_INTERFACE = rf"{_IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)"

_LABEL = "[a-zA-Z0-9](?:-?[a-zA-Z0-9]){0,30}"  # A label with "--" would have to be valid Punycode.
# email-validator rejects the special-use domains arpa, invalid, local, localhost, onion and test.
_RESERVED_PREFIXES = ("arp", "inv", "loc", "oni", "tes")
_UNRESERVED_PREFIX = "|".join(
    f"{first}(?:[a-z&&[^{second}]][a-z]|{second}[a-z&&[^{third}]])"
    for first, second, third in map(tuple, _RESERVED_PREFIXES)
)
_EMAIL_SUFFIX = f"(?:[a-z]{{2,3}}|(?:[a-z&&[^ailot]][a-z]{{2}}|{_UNRESERVED_PREFIX})[a-z]{{1,21}})"
_EMAIL = rf"[\w%+'-](?:\.?[\w%+'-]){{0,47}}@(?:{_LABEL}\.){{1,5}}{_EMAIL_SUFFIX}"
_URL_CHARACTER = rf"(?:[\w.~!$&'()*+,;=:@/-]|%{_HEX}{{2}})"
_URL_QUERY = rf"(?:\?(?:{_URL_CHARACTER}|\?)*)?(?:#(?:{_URL_CHARACTER}|\?)*)?"
_PORT = r"(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
# A host whose last label is a number has to be an IPv4 address.
_HOST = rf"(?:(?:{_LABEL}\.)*[a-zA-Z](?:-?[a-zA-Z0-9]){{0,30}}|{_IPV4}|\[{_IPV6}\])"
_URL_PATH = f"(?:/{_URL_CHARACTER}*)?{_URL_QUERY}"
_AUTHORITY = rf"(?:[\w.~-]+(?::[\w.~-]+)?@)?{_HOST}(?::{_PORT})?"
_HTTP_URL = f"https?://{_AUTHORITY}{_URL_PATH}"
# The file scheme takes no port or user.
_SCHEME = "(?:[a-eg-z][a-z0-9+.-]*|f(?:[a-hj-z0-9][a-z0-9+.-]*)?)"
_URI = (
    f"{_SCHEME}://{_AUTHORITY}{_URL_PATH}|file:///{_URL_CHARACTER}*"
    rf"|(?:mailto|urn|tel|data|geo|doi|sms):[\w+]{_URL_CHARACTER}*{_URL_QUERY}"
)


def _build_uuid_pattern(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _build_base64_pattern(plus: str, slash: str) -> str:
    """Encodings of ASCII, since pydantic's Base64Str has the schema of Base64Bytes and must decode."""
    first, second = "[A-Za-f]", "[A-HQ-Xg-nw-z0-3]"
    third, fourth = "[ABEFIJMNQRUVYZcdghklopstwx014589]", f"[A-Za-z0-9{plus}{slash}]"
    tail = f"{first}(?:[AQgw]==|{second}[AEIMQUYcgkosw048]=)"
    return f"(?:{first}{second}{third}{fourth})*(?:{tail})?"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P(?:{_DAY_DURATION}(?:{_CLOCK_DURATION})?|{_CLOCK_DURATION}|{_COUNT}W)",
    "email": _EMAIL,
    "name-email": f"(?:[a-zA-Z]{{1,30}} ){{1,4}}<{_EMAIL}>|{_EMAIL}",
    "uri": _URI,
    "uuid": _build_uuid_pattern(_HEX, _HEX),
    **{f"uuid{version}": _build_uuid_pattern(version, "[89abAB]") for version in "12345678"},
    "ipv4": _IPV4,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "base64": _build_base64_pattern("+", "/"),
    "base64url": _build_base64_pattern(r"\-", "_"),
    # Unicode versions agree on these, unlike on the Extended_Pictographic in Zod's own pattern.
    "emoji": r"[\p{Emoji}\p{Emoji_Component}]+",
    "fraction": r"-?\d{1,99}(?:/[1-9]\d{0,98}|\.\d{1,99})?",
}


def get_format_pattern(schema: Json) -> str | None:
    """The anchored pattern for the `format` of `schema`, or None if that format has none."""
    name = schema["format"]
    if name == "uri" and schema.get("maxLength") == HTTP_URL_MAX_LENGTH:
        return f"^{_HTTP_URL}$"
    if name in FREE_FORMATS and schema.get("contentEncoding") != "binary":  # That is Zod's file.
        counts_bytes = name != "path" and "maxLength" in schema
        return r"^[\x00-\x7F]*$" if counts_bytes else r"^[\s\S]*$"
    return f"^(?:{_PATTERNS[name]})$" if name in _PATTERNS else None
