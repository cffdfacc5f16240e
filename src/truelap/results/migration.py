"""Fields that files from the first release lack, derived from the words that those files hold.

This is the only code that reads prose. The words are those of that release, and never change.
"""

import ast
import re
from itertools import islice
from operator import add
from typing import Any

Fields = dict[str, Any]

_LONGEST_MESSAGE = 1000  # characters that are searched; a longer message is from a damaged file
_MOST_RANKS = 1 << 16  # ranks that are read from a message; more are from a damaged file
_SIZES = {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}
_SIZES |= {prefix: 1000**power for power, prefix in enumerate(["", *"kMGTPE"])}

# Templates for each finding's message. <name> matches text. <name:x> matches a number (n), a time
# or an amount with a prefix (t), a percentage (p), a list (l) or a list of ranks (r). After a `|`,
# `name=value` is evidence that a match implies.
_EVIDENCE = {
    "input-mutated": ["The call changes <inputs:l>, so"],
    "not-steady": [
        *("were still <still_doing:l> when", "rose from <warmup_time:t> in"),
        *("Wall time <change:p> while|clock='wall'", "Device time <change:p> while|clock='device'"),
        "busy for <device_time:t> in one pass, yet a whole call took <wall_time:t> in",
    ],
    "few-samples": ["had room for <samples:n>.", "for which <budget_needed:t> should"],
    "slower-when-traced": ["busy for <device_time:t> while", "took <pipelined_time:t> each"],
    "busy-thread": ["waits <gil_wait:t> to"],
    "tracing-unavailable": [
        *("traced: <reason>. |used_events=False", "from events|used_events=True"),
    ],
    "synchronizes": ["GPU <waits:n> time", "held back|waits=None"],
    "side-stream": ["runs for <overrun:t> after"],
    "allocates": ["memory <allocations:n> time"],
    "above-ceiling": [
        *("<rate:t>FLOP/s is|unit='FLOP/s'", "<rate:t>B/s is|unit='B/s'"),
        "is <share:n>x this GPU's ceiling (<ceiling_name>), so",
    ],
    "throttled": ["^<device> ran at <clock_mhz:n> of <top_clock_mhz:n> MHz (<reasons:l>)"],
    "shared-device": ["^<device> is also held by <other_processes:n> ", "<rank_count:n> ranks"],
    "preloaded": ["imports <modules:l>, which"],
    "clocks-disagree": [
        "^<candidate> takes <device_ratio:n>x the device time of <baseline>, but <wall_ratio:n>x"
    ],
    "mean-differs": [
        "^<candidate> takes <ratio:n>x the time of <baseline> as a rule, but <mean_ratio:n>x"
    ],
    "placement": ["^<candidate> and <baseline> work on"],
    "outputs-differ": [
        "^<candidate> does not return what <baseline> does: <difference>. Find",
        "does: <difference>; the relative error is <error:n> on average, where <tolerance:n> is",
    ],
    **{code: [f"On <devices:l>, {rest}"] for code, rest in (("tf32", "float"), ("random", "two"))},
    "no-steps": ["No step|has_laps=False", "Only its laps|has_laps=True"],
    "watch-failed": ["ran on (<error>). The"],
    "slow-line": [
        "^<line> takes <time:t> a step (<share:p>)|waits=False",
        "^<line> waits for the GPU, <time:t> a step (<share:p>)|waits=True",
        *("^<line>, in <inside>, takes", "^<line>, in <inside>, waits", "idle time, <gpu_idle:p>"),
    ],
    "cpu-contention": [
        "its <compute:t> a step, it ran for <ran:t> and waited <queued:t> for a core: <workers:n> ",
        "used <worker_cores:n> of <cores:n> usable cores, beside <threads:n> ",
    ],
    "duplicate-samples": ["has <with_one:n> sample", "<with_two:n> with two", "same <shared:n> "],
    "missing-ranks": ["Of <size:n> rank", "came from <ranks:r>"],
    "shared-cores": ["<rank_count:n> ranks with <threads:n> thread", "share <cores:n> usable"],
    "straggler": [
        *("Rank <rank:n> ", "works <excess:t> a step", "<share_of_step:p> of the step"),
        "<share_of_run:p> of the run",
        *("most of it in <part>. The", "most of it in <part> (<line>). The"),
    ],
    "ranks-disagree": ["from <fastest:t> to <slowest:t> a"],
    "rank-failed": [
        *("<ranks:r> died|how='died'", "<ranks:r> hung|how='hung'", "<ranks:r> ended|how='left'"),
        *("exit code <status:n>", "hung, at <line>: no progress", "progress for <stalled:t>,"),
    ],
}
_CRASHES = r"(?!.*(--steps|KeyboardInterrupt|SystemExit|SIGINT|code 130))."
_NUMBER = r"\d[\d,]*(?:\.\d+)?(?:e[+-]\d\d)?"
_PATTERNS = {
    "n": _NUMBER,
    "t": rf"{_NUMBER} (?:[mµn]?s|[kMGTPE]?)",
    "p": rf"(?:rose by |fell by )?{_NUMBER}%",
    "r": r"[Rr]anks? \d[\d, -]*(?<=\d)",
}


def derived(record: str, saved: Fields) -> Fields:
    """Values for the newer fields of the class named `record`, from its `saved` fields."""
    methods = saved.get("methods", {})
    match record:
        case "Finding":
            words = f"{saved['message']} {saved['remedy']}"[:_LONGEST_MESSAGE]
            return {"evidence": _evidence(saved["code"], words)}
        case "Timing":
            host, device = methods.get("host", ""), methods.get("device", "")
            batch = re.search(r"over batches of (\d{1,9}) calls", host)
            attached = re.search(r"CUPTI still attached \((.*)\)", host)
            instrument = "CUPTI" if device.startswith("CUPTI:") else "CUDA events"
            return {
                "batch": int(batch[1]) if batch else 1,
                "still_attached": attached and attached[1],
                "instrument": saved["device"] and instrument,
            }
        case "Comparison":
            return {"outputs": methods.get("outputs", "not checked").partition(":")[0]}
        case "DeviceRow":
            return {"raised": (saved.get("problem") or "").startswith("it raises")}
        case "Verification":
            return {"is_own_reference": saved["reference"].startswith("the CPU's own result")}
        case "Line":
            return {"location": saved["place"].partition(" `")[0]}
        case "Run":
            return {
                "hit_step_limit": "--steps" in (saved.get("ended") or ""),
                "crashed": bool(re.match(_CRASHES, saved.get("ended") or "")),
                "has_loader": "data" not in methods,
                "stages_explain_wait": "stages" not in methods,
            }
        case "Job":
            steps = [member.steps for member in saved["members"]]
            return {"straggler_sought": len(steps) > 1 and min(steps) >= 7}
        case "Tuning":
            return {"out_of_budget": "budget" in methods}
    return {}


def _evidence(code: str, words: str) -> Fields:
    """A finding's evidence, parsed from its text. Figures have only the text's three digits."""
    found: Fields = {}
    if lead := re.match(r"(In|With|First at) (.+?): ", words):
        key = {"In": "candidate", "With": "job_size", "First at": "point"}[lead[1]]
        size = re.fullmatch(r"(\d{1,9}) ranks?", lead[2])
        found[key], words = int(size[1]) if size else lead[2], words[lead.end() :]
    for template, _, implied in (text.partition("|") for text in _EVIDENCE.get(code, ())):
        holes = re.findall(r"<(\w+):?(\w?)>", template)
        around = [re.escape(text).replace(r"\^", "^") for text in re.split(r"<[\w:]+>", template)]
        groups = [f"({_PATTERNS.get(kind, '.{1,200}?')})" for _, kind in holes]
        if match := re.search("".join(map(add, around, [*groups, ""])), words):
            texts = zip(holes, match.groups(), strict=True)
            found |= {name: _value(text, kind) for (name, kind), text in texts}
            name, _, value = implied.partition("=")
            found |= {name: ast.literal_eval(value)} if name else {}
    return found


def _value(text: str, kind: str) -> object:
    if kind == "r":
        ranges = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", text)
        ranks = (n for low, high in ranges for n in range(int(low), int(high or low) + 1))
        return list(islice(ranks, _MOST_RANKS))
    if kind not in _PATTERNS:
        return re.split(", | and ", text) if kind == "l" else text
    figure = min(float(re.findall(_NUMBER, text)[0].replace(",", "")), 1e100)
    if kind == "n":
        return int(figure) if text.replace(",", "").isdigit() else figure
    if kind == "p":
        return figure / (-100 if text.startswith("fell") else 100)
    return figure * _SIZES[text.partition(" ")[2]]
