"""The lines that `jaxllm doctor` prints."""

from dataclasses import dataclass


@dataclass
class Finding:
    label: str
    value: str
    advice: str = ""


def print_findings(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.value:
            print(f"{finding.label:<15}{finding.value}")
    advice = [f"- {finding.advice}" for finding in findings if finding.advice]
    print("\nTo change:" if advice else "\nNothing to change.", *advice, sep="\n", flush=True)
