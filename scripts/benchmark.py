"""Time lmaudit beside its peers. Every figure is a ratio within one run; use an idle machine."""

import ast
import compileall
import importlib
import sys
from pathlib import Path


def read_summaries() -> dict[str, str]:
    """Return each benchmark's first docstring line, without importing its optional dependencies."""
    summaries = {}
    for path in sorted(Path(__file__).with_name("benchmarks").glob("*.py")):
        module = ast.parse(path.read_text("utf-8"))
        if any(getattr(node, "name", None) == "main" for node in module.body):
            summaries[path.stem] = (ast.get_docstring(module) or "").partition("\n")[0]
    return summaries


def main() -> None:
    summaries = read_summaries()
    name, *options = sys.argv[1:] or ["--help"]
    if name not in summaries:
        print(f"{__doc__}\n\nusage: python scripts/benchmark.py NAME [--help] [options]\n")
        print("\n".join(f"  {benchmark:<14}{summary}" for benchmark, summary in summaries.items()))
        sys.exit(name not in ("-h", "--help"))
    # pip does this for an installed package, and so for the peers, but not for a checkout.
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
    importlib.import_module(f"benchmarks.{name}").main(options)


if __name__ == "__main__":
    main()
