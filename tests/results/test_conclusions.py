"""Verdicts and findings are data, also in files from before they were."""

import copy
import inspect
import json
import pickle
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import truelap
from tests.helpers import DATA, words
from truelap.catalog import from_json
from truelap.results import findings
from truelap.results.codec import decode
from truelap.results.export import to_json, to_markdown
from truelap.results.verdicts import Bound, Speed

# What the first release said in its tests, each with the evidence that its words hold.
OLD_FINDINGS = json.loads((DATA / "first-release-findings.json").read_text())
KINDS = {k.code: k for k in vars(findings).values() if isinstance(k, findings.FindingKind)}


def loaded(name, change=lambda result: None):
    document = json.loads((DATA / f"v1-{name}.json").read_text())
    change(document["results"][0])
    return from_json(json.dumps(document).encode())[0]


@pytest.mark.parametrize("verdict", [*Bound, *Speed])
def test_a_verdict_passes_for_its_string(verdict):
    text = verdict.value
    assert (verdict, str(verdict), f"{verdict:>30}", repr(verdict)) == (
        text,
        text,
        f"{text:>30}",
        repr(text),
    )
    assert ({text: 1}[verdict], json.dumps(verdict)) == (1, json.dumps(text))
    assert pickle.loads(pickle.dumps(verdict)) is copy.deepcopy(verdict) is verdict


def test_loaded_verdicts_are_typed_and_one_from_a_later_release_stays_text():
    assert loaded("bench").verdict is Bound.DEVICE
    assert loaded("compare")["new"].verdict is Speed.FASTER
    assert {type(row.verdict) for row in loaded("sweep").rows if row.time} == {Speed}
    later = loaded("bench", lambda result: result.update(verdict="quantum-bound"))
    assert (later.verdict, "Quantum-bound" in str(later)) == ("quantum-bound", True)


def test_a_finding_keeps_its_evidence_through_a_file(gpu):
    timing = truelap.bench(lambda: (gpu.launch(1e-3), gpu.synchronize()))
    (finding,) = timing.findings
    assert (finding.evidence["waits"], finding.evidence["lines"][0]["waits"]) == (1, 1)
    assert from_json(to_json([timing]).encode())[0].findings == (finding,)


@pytest.mark.parametrize("saved", OLD_FINDINGS, ids=lambda saved: saved["code"])
def test_an_old_finding_gets_its_evidence(saved):
    old = {key: text for key, text in saved.items() if key != "evidence"}
    finding = decode(truelap.Finding, old, "finding")
    assert asdict(finding) == saved
    fields = inspect.signature(KINDS[finding.code].words).parameters
    assert finding.evidence.keys() <= {*fields, "candidate", "job_size", "point"}


def test_every_released_finding_has_an_old_example():
    assert {saved["code"] for saved in OLD_FINDINGS} <= set(findings.CODES)
    assert len({saved["code"] for saved in OLD_FINDINGS}) == 30


@given(
    st.sampled_from(OLD_FINDINGS),
    st.integers(0, 200),
    st.integers(0, 9),
    st.text("0123456789.,e- %sµ"),
)
def test_a_damaged_old_finding_still_loads_and_saves(saved, at, lost, junk):
    message = saved["message"][:at] + junk + saved["message"][at + lost :]
    finding = decode(truelap.Finding, {"code": saved["code"], "message": message, "remedy": ""}, "")
    assert json.dumps(finding.evidence, allow_nan=False)


def test_old_files_get_the_fields_that_were_only_words():
    host = "the host's clock, over batches of 64 calls, with CUPTI still attached (why, then)"
    timing = loaded("bench", lambda result: result["methods"].update(host=host))
    assert (timing.batch, timing.still_attached, timing.instrument) == (64, "why, then", "CUPTI")
    assert (loaded("compare").outputs, loaded("job").straggler_sought) == ("differ", True)
    assert loaded("run-timeline").lines[0].location == "train_timm.py:19"
    for name, field, change in [
        ("run", "hit_step_limit", lambda result: result.update(ended="by --steps 5")),
        ("run", "has_loader", lambda result: result["methods"].update(data="no DataLoader")),
        ("run", "stages_explain_wait", lambda result: result["methods"].update(stages="little")),
        ("loader", "out_of_budget", lambda result: result["methods"].update(budget="ran out")),
        ("verify", "is_own_reference", lambda r: r.update(reference="the CPU's own result, as")),
    ]:
        before = loaded(name, lambda result: result.update(ended=None))
        assert getattr(loaded(name, change), field) != getattr(before, field), field
    raising = loaded(
        "verify", lambda r: r["rows"][0].update(ok=False, problem="it raises KeyError")
    )
    assert (raising.rows[0].raised, "it raises on cpu" in words(raising)) == (True, True)


def test_rewording_a_result_does_not_change_its_verdict():
    def verdict(result):
        return str(result).splitlines()[-1]

    tuning, verification = loaded("loader"), loaded("verify")
    assert verdict(replace(tuning, methods={"budget": "plenty"})) == verdict(tuning)
    only_cpu = replace(verification, rows=verification.rows[:1])
    assert verdict(replace(only_cpu, reference="the CPU's own result")) == verdict(only_cpu)
    assert verdict(replace(only_cpu, is_own_reference=True)).startswith("Nothing to check")


@pytest.mark.parametrize("name", ["bench", "compare", "sweep", "run", "job"])
def test_markdown_has_each_findings_remedy(name):
    result = replace(loaded(name), findings=(truelap.Finding("throttled", "Hot", "Let it cool"),))
    assert "- **throttled** Hot Let it cool" in to_markdown([result])


def test_evidence_from_a_numpy_argument_can_be_saved(cpu):
    candidates = {name: lambda n=n: cpu.work(1e-3) or n for name, n in (("a", 1.0), ("b", 2.0))}
    comparison = truelap.compare(candidates, tolerance=np.float32(0.25))
    assert from_json(to_json([comparison]).encode())[0].findings[0].evidence["tolerance"] == 0.25
