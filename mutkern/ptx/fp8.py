"""Makes code that Triton compiled for sm_89 convert float32 to 8-bit floats as its code for sm_90 does."""

import functools
import re

_STEPS = re.compile(
    r"cvt\.rz\.f16\.f32\s+(?P<half>%\w+),\s*(?P<single>%\w+);"
    r"|mov\.b32\s+(?P<pair>%\w+),\s*\{(?P<low>%\w+),\s*(?P<high>%\w+)\};"
    r"|(?P<convert>cvt\.rn\.satfinite\.e\dm\dx2)\.f16x2\s+(?P<result>%\w+),\s*(?P<operand>%\w+);"
)


@functools.lru_cache(maxsize=64)
def rounded_once(ptx: str) -> str:
    """For sm_89 Triton first truncates to float16, so a value just above a tie is rounded down."""
    singles, pairs = dict[str, str](), dict[str, tuple[str, str]]()

    def rewrite(step: re.Match[str]) -> str:
        if step["half"]:
            singles[step["half"]] = step["single"]
        elif step["pair"] and step["low"] in singles and step["high"] in singles:
            pairs[step["pair"]] = singles[step["high"]], singles[step["low"]]
        elif step["operand"] in pairs:
            return f"{step['convert']}.f32 {step['result']}, {', '.join(pairs[step['operand']])};"
        return step[0]

    return _STEPS.sub(rewrite, ptx) if ".satfinite." in ptx else ptx
