"""A campaign's short summary, and all its details."""

import shlex
from dataclasses import asdict

from .campaign import Campaign, Finding

MOST_CHARACTERS = 9500


def replay_command(finding: Finding, device: str) -> str:
    cases = filter(None, (finding.prelude, finding.shrinker.best.case))
    return shlex.join(["python", "-m", __package__, "--device", device, "--replay", *cases])


def summary(campaign: Campaign, device: str, seed: int) -> str:
    counts = ", ".join(f"{op} {campaign.cases[op]}" for op in campaign.greeting.get("ops", ()))
    totals, findings = campaign.totals, list(campaign.findings.values())
    ending = (
        f"{device}, seed {seed}: {campaign.cases.total()} distinct cases in "
        f"{campaign.seconds:.0f} s, and {campaign.refusals.total()} documented refusals\n"
        f"{counts}\n"
        f"{totals['gradients']} gradients compared, {totals['fences']} allocations fenced\n"
        f"{len(campaign.kernels)} of {len(campaign.greeting.get('kernels', ()))} kernels reached; "
        f"{totals['forced']} cases forced one\n"
        f"{sum(each.count for each in findings)} mismatches of {len(findings)} kinds"
    )
    # Each symptom and each op gets a place before any gets another.
    ranks, seen = [], []
    for finding in findings:
        words = finding.first.symptom, finding.first.op
        ranks.append(sum(map(seen.count, words)))
        seen += words
    paragraphs, room = [], MOST_CHARACTERS - len(ending)
    for _, finding in sorted(zip(ranks, findings, strict=True), key=lambda pair: pair[0]):
        paragraph = _paragraph(finding, device)
        if (room := room - len(paragraph) - 1) < 0:
            paragraphs.append(f"and {len(findings) - len(paragraphs)} more kinds")
            break
        paragraphs.append(paragraph)
    return "\n".join([*paragraphs, ending])


def _paragraph(finding: Finding, device: str) -> str:
    best = finding.shrinker.best
    ran = [] if " kernel=" in best.case else best.kernels[:3]
    lines = (
        f"{best.op}: {best.symptom} ({finding.count} times; {finding.note})",
        best.detail[:240],
        " ".join(ran),
        replay_command(finding, device),
    )
    return "\n  ".join(filter(None, lines))


def details(campaign: Campaign, device: str, seed: int) -> dict[str, object]:
    findings = [
        {
            "replay": replay_command(finding, device),
            "count": finding.count,
            "note": finding.note,
            "shrunk": asdict(finding.shrinker.best),
            "cases": [[each.case, each.detail, *each.kernels] for each in finding.cases],
        }
        for finding in campaign.findings.values()
    ]
    return {
        "device": device,
        "seed": seed,
        "seconds": round(campaign.seconds, 1),
        "cases": dict(campaign.cases),
        **campaign.totals,
        "findings": findings,
        "refusals": [
            f"{count} times: {reason} ({campaign.refused_cases[reason]})"
            for reason, count in campaign.refusals.most_common()
        ],
        "seconds_by_op": {op: round(x, 1) for op, x in campaign.seconds_by_op.items()},
        "kernels_reached": len(campaign.kernels),
        "kernels_not_reached": sorted(set(campaign.greeting.get("kernels", ())) - campaign.kernels),
    }
