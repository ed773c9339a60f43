from benchmarks.suite import run_suite

if __name__ == "__main__":
    raise SystemExit(run_suite())
