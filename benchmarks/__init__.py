"""Side-by-side measurements. Run each alone, as `python -m benchmarks.NAME`."""
