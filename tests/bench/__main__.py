"""Runs each tests/bench/bench_*.py, in a network namespace with no route out.

A module's run(report) measures gpuprov and its peers side by side, and adds rows to the report.
"""
import argparse
import importlib
import os
import pathlib
import subprocess
import sys

from tests.bench.report import Report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=pathlib.Path, default="build")
    parser.add_argument("--match", default="")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        if os.geteuid() != 0:
            sys.exit("the benchmarks need root, for a network namespace of their own")
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-B", "-m", "tests.bench",
                              "--inside", *sys.argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["GPUPROV_BUILD"] = str(options.build.resolve())
    report = Report()
    for source in sorted(pathlib.Path(__file__).parent.glob("bench_*.py")):
        if options.match in source.stem:
            importlib.import_module(f"tests.bench.{source.stem}").run(report)
    report.print()


if __name__ == "__main__":
    main()
