"""The flags of `vllm serve` and of SGLang's launcher. Read `table.py` first."""
