"""`cargo xtask package` runs this where the package is installed, with neither vLLM nor NumPy."""

from importlib.metadata import files

import infermem

kv = infermem.KvManager(64, 16)
prompt = list(range(100))
for expected in (0, 96):
    sequence = kv.admit(prompt)
    hit = kv.num_committed(sequence)
    assert hit == expected, f"{hit} tokens hit, not {expected}"
    kv.reserve(sequence, len(prompt) - hit)
    kv.commit(sequence, prompt[hit:])
    kv.release(sequence)

installed = [str(file) for file in files("infermem") or []]
for part in ("py.typed", ".pyi", "vllm/__init__.py", "LICENSE-MIT", "LICENSE-APACHE"):
    assert any(file.endswith(part) for file in installed), f"no {part} among {installed}"
