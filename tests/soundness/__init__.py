"""The soundness fuzzer. docs/testing.md describes it."""
