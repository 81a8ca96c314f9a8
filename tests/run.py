"""Runs the suites of the named tiers side by side, and sums them up.

A suite is a CUnit program built from tests/unit, or a unittest module in another folder
of tests. A word picks the suites, or else the tests, whose names contain it.
"""
import argparse
import concurrent.futures
import os
import pathlib
import re
import subprocess
import sys
import time

ROOT = pathlib.Path(__file__).resolve().parent.parent
SUITE_SECONDS_MAX = 1200


def suites(tier, build, word):
    for source in sorted((ROOT / "tests" / tier).glob("test_*.c" if tier == "unit" else "test_*.py")):
        name = f"{tier}/{source.stem}"
        pick = [] if word in name else [word]
        if pick and word not in source.read_text():
            continue
        if tier == "unit":
            yield name, [str(build / "tests" / name), *pick]
        else:
            module = "tests." + name.replace("/", ".")
            yield name, [sys.executable, "-B", "-m", "unittest", "-v", module,
                         *(["-k", word] if pick else [])]


def tally(output):
    """How many tests passed, failed and were skipped, from CUnit's or unittest's summary."""
    cunit = re.search(r"^\s+tests\s+\d+\s+\d+\s+(\d+)\s+(\d+)", output, re.M)
    if cunit:
        return int(cunit[1]), int(cunit[2]), 0
    summary = re.search(r"^Ran (\d+) tests? in .*\n\n(.*)", output, re.M)
    if not summary:
        return 0, 0, 0
    counts = {key: int(count) for key, count in re.findall(r"(\w+)=(\d+)", summary[2])}
    failed, skipped = counts.get("failures", 0) + counts.get("errors", 0), counts.get("skipped", 0)
    return max(int(summary[1]) - failed - skipped, 0), failed, skipped


def run(name, command, build):
    began = time.monotonic()
    done = subprocess.run(
        ["timeout", "--foreground", str(SUITE_SECONDS_MAX), *command], cwd=ROOT, text=True,
        errors="replace", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "GPUPROV_BUILD": str(build), "G_SLICE": "always-malloc"})
    passed, failed, skipped = tally(done.stdout)
    failed = max(failed, int(done.returncode != 0))
    detail = done.stdout if failed else "".join(re.findall(r".*\bskipped .*\n", done.stdout))
    print(f"{detail}{'FAIL' if failed else 'ok':4} {name} "
          f"({passed + failed} tests, {time.monotonic() - began:.1f} s)", flush=True)
    return passed, failed, skipped


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=pathlib.Path, default=ROOT / "build")
    parser.add_argument("--match", default="")
    parser.add_argument("tiers", nargs="+", choices=["unit", "e2e", "clouds", "integration", "gpu"])
    options = parser.parse_args()
    build = options.build.resolve()
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count() + 1) as pool:
        runs = [pool.submit(run, name, command, build) for tier in reversed(options.tiers)
                for name, command in suites(tier, build, options.match)]
    passed, failed, skipped = (sum(each.result()[i] for each in runs) for i in range(3))
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed or not passed + skipped else 0


if __name__ == "__main__":
    sys.exit(main())
