"""A regex for each string format, covering its common spelling."""

from mmserve.request_errors import RequestError

# xgrammar's own formats allow values such as February 31, and ignore maxLength.
_YEAR = "[12][0-9]{3}"
_LEAP_YEAR = "([12][0-9](0[48]|[2468][048]|[13579][26])|(1[26]|2[048])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,6}})?"
_TIME = f"{_LOCAL_TIME}(Z|[+-]{_CLOCK})"
_SPAN = "T(nH(nM(nS)?)?|nM(nS)?|nS)"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
# The repeat counts keep an email address within its limit of 254 characters.
_HOST = r"(w{1,24}(-w{1,12}){0,2}\.){1,3}(w{1,12}\.){0,2}[A-Za-z]{2,12}".replace("w", "[A-Za-z0-9]")
_PORT = "([1-9][0-9]{0,3}|[1-5][0-9]{4})"
_IN_URI = "[A-Za-z0-9._~/?&=+,:@()!$'*;-]"
_ORIGIN = f"https?://({_HOST}|localhost|{_IPV4})(:{_PORT})?"
# This is verbose because xgrammar counts a run quickly only if one literal follows it.
_URI_TAIL = "([/?](c{0,100}|c{0,100}#c{0,40}|c{0,100}%h{2}(c{0,40}%h{2}){0,ESCAPES}REST)|#c{0,40}|)"
_URI_TAIL = _URI_TAIL.replace("REST", "(c{0,40}|c{0,40}#c{0,40})")
_URI = _ORIGIN + _URI_TAIL.replace("c", _IN_URI).replace("h", "[0-9A-Fa-f]")
_URI_LENGTH, _LENGTH_PER_ESCAPE, _MAX_ESCAPES = 390, 43, 29
_SEGMENT = "/[A-Za-z0-9._~-]*"
_PATH = f"/?([A-Za-z0-9._~-]+({_SEGMENT})*)?([?]{_IN_URI}*)?(#{_IN_URI}*)?"
_POINTER = "(/[^~]*(~[01][^~]*)*)?"
_LITERAL = "[A-Za-z0-9 _.,:;/@=<>!%&'#-]"
_CLASS = r"(\\[dwsDWS.*+?()/$^|\\]|\[\^?(a-z|A-Z|0-9|[_. ])+\])"
_BASE64 = "(w{4})*(w{2}==|w{3}=)?".replace("w", "[A-Za-z0-9+/]")
_UUID = "h{8}-h{4}-Vh{3}-[89ab]h{3}-h{12}".replace("h", "[0-9a-f]")
_GROUPS = [f"(h(:h){{0,{n - 1}}})?::(h(:h){{0,{6 - n}}})?" for n in range(1, 7)]
FORMATS = {
    "base64": _BASE64,
    "byte": _BASE64,
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P((nY(nM(nD)?)?|nM(nD)?|nD)({_SPAN})?|{_SPAN}|nW)".replace("n", "[0-9]{1,4}"),
    "email": rf"[A-Za-z0-9_+-]{{1,20}}(\.[A-Za-z0-9_+-]{{1,20}}){{0,2}}@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": "|".join(["h(:h){7}", *_GROUPS]).replace("h", "[0-9a-f]{1,4}"),
    "uri": _URI,
    "uuid": _UUID.replace("V", "[1-8]"),
    **{f"uuid{version}": _UUID.replace("V", version) for version in "1345678"},
    "uri-reference": f"{_URI}|{_PATH}",
    "uri-template": rf"({_ORIGIN})?({_SEGMENT}|/\{{[A-Za-z_]{{1,24}}\}})+",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]{{0,3}})(#|{_POINTER})",
    "regex": rf"\^?{_LITERAL}*(({_LITERAL}[*+?]|{_CLASS}[*+?]?|\|){_LITERAL}*)*\$?",
}
_SYNONYMS = {"iri": "uri", "iri-reference": "uri-reference", "idn-email": "email"}
_SYNONYMS |= {"idn-hostname": "hostname", "host-name": "hostname", "ip-address": "ipv4"}
FORMATS |= {name: FORMATS[other] for name, other in _SYNONYMS.items()}

# Two patterns cannot be enforced on one string, but zod 4 sends a pattern with each format.
# `WITH_PATTERN` maps these known pairs to one regex that satisfies both.
_ZOD_DATE = (
    r"(?:(?:\d\d[2468][048]|\d\d[13579][26]|\d\d0[48]|[02468][048]00|[13579][26]00)-02-29"
    r"|\d{4}-(?:(?:0[13578]|1[02])-(?:0[1-9]|[12]\d|3[01])|(?:0[469]|11)-(?:0[1-9]|[12]\d|30)"
    r"|(?:02)-(?:0[1-9]|1\d|2[0-8])))"
)
_ZOD_TIMES = [
    rf"(?:[01]\d|2[0-3]):[0-5]\d{seconds}"
    for seconds in (r"(?::[0-5]\d(?:\.\d+)?)?", r":[0-5]\d(?:\.\d+)?")
]
_ZOD_OFFSET = r"([+-](?:[01]\d|2[0-3]):[0-5]\d)"
_ZOD_EMAILS = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
    r"^(?:[A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]"
    r"@(?:[A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
)
_ZOD_UUID = "h{8}-h{4}-[1-8]h{3}-[89abAB]h{3}-h{12}".replace("h", "[0-9a-fA-F]")
_NIL = "00000000-0000-0000-0000-000000000000"
WITH_PATTERN = {
    **{("email", pattern): FORMATS["email"] for pattern in _ZOD_EMAILS},
    ("uuid", f"^({_ZOD_UUID}|{_NIL}|{_NIL.replace('0', 'f')})$"): FORMATS["uuid"],
    ("uuid", f"^({_ZOD_UUID.replace('[1-8]', '4')})$"): FORMATS["uuid4"],
    ("date", f"^{_ZOD_DATE}$"): _DATE,
    **{
        ("date-time", f"^{_ZOD_DATE}T(?:{time}(?:{zones}))$"): f"{_DATE}T{ours}"
        for time in _ZOD_TIMES
        for zones, ours in (("Z", f"{_LOCAL_TIME}Z"), (f"Z|{_ZOD_OFFSET}", _TIME))
    },
}


def format_pattern(name: str, pattern: str | None, max_length: int | None) -> str:
    """Returns a regex for strings that have the format and also match `pattern`, if given."""
    if pattern and (name, pattern) not in WITH_PATTERN:
        raise RequestError('cannot be enforced beside this "pattern"')
    num_escapes = (
        _MAX_ESCAPES if max_length is None else (max_length - _URI_LENGTH) // _LENGTH_PER_ESCAPE
    )
    spelling = WITH_PATTERN[name, pattern] if pattern else FORMATS[name]
    return f"^({spelling.replace('ESCAPES', str(min(max(num_escapes, 0), _MAX_ESCAPES)))})$"
