"""Compile every kernel for a GPU that need not be there, and print what each uses. Run without the interpreter.

python -m tests.compile_kernels 90                    # the loss, the attention map and the batch
python -m tests.compile_kernels 90 resnet32 wrn28_2   # the fused convolutions of these networks
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ktg_fast.kernels import attention_map, convolution, cut_batch, graph_loss, update
from ktg_fast.kernels.launching import compiling_on
from ktg_fast.kernels.operands import Window
from ktg_fast.kernels.tilings import tilings_for

from .fusing import slot_of

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def variants():
    floats = "table progress metrics grad_logits grad_aux grad_maps grad_shared"
    contiguous = {"logits_c": 1, "labels_b": 1}  # Triton makes a constant of an argument that is 1
    for dtype, nodes, constants in [
        ("fp32", 8, contiguous),
        ("bf16", 8, {}),
        ("fp16", 16, contiguous | {"B": 1}),
        ("bf16", 32, contiguous),
        ("fp32", 60, {}),
    ]:
        pointers = dict.fromkeys(floats.split(), "fp32") | dict.fromkeys(["logits", "aux", "maps"], dtype)
        tile = graph_loss.tile(nodes)
        yield graph_loss.graph_loss_kernel, pointers | {"labels": "i64", "windows": "i32"}, constants | tile
    for dtype, power, constants in [
        ("bf16", 2.0, {"stride_c": 1}),
        ("fp32", 1.0, {"stride_x": 1}),
        ("fp16", 2.5, {"H": 1, "W": 1}),
    ]:
        constants = constants | attention_map.TILE | {"POWER": power}
        yield attention_map.attention_map_kernel, {"features": dtype, "out": "fp32"}, constants
        yield attention_map.attention_map_grad_kernel, {"features": dtype, "upstream": "fp32", "out": dtype}, constants
    for border, constants in enumerate([{"C": 1, "out_x": 1}, {}, {"out_c": 1}]):
        pointers = {"images": "u8", "rows": "i64", "boxes": "fp32", "out": "fp32"}
        yield cut_batch.cut_batch_kernel, pointers, constants | {"BORDER": border, "BLOCK": cut_batch.BLOCK}


def usage(kernel, pointers, constants, capability):
    constants = dict(constants)
    options = {name: constants.pop(name) for name in ("num_warps", "maxnreg") if name in constants}
    signature = {
        name: "constexpr"
        if name in constants
        else f"*{pointers[name]}"
        if name in pointers
        else "i64"
        if name == "aux_nodes"
        else "i32"
        for name in kernel.arg_names
    }
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(kernel.arg_names) if name in pointers}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options
    )
    return {**constants, **report(compiled)}


def report(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        text = subprocess.run([CUOBJDUMP, "-res-usage", cubin.name], capture_output=True, text=True, check=True).stdout
    used = {key: int(re.search(rf"{key}:(\d+)", text)[1]) for key in ("REG", "STACK", "LOCAL")}
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        **used,
        "shared": compiled.metadata.shared,
        "tensor cores": bool(re.search(r"wgmma\.mma_async|mma\.sync", ptx)),
        "128-bit loads": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg.*0x10", ptx)),
        "float atomics": bool(re.search(r"(atom|red)\.global\S*f(16|32|64)", ptx)),
        "ordered ticket": bool(re.search(r"atom\.global\.gpu\.acq_rel", ptx)),
    }


def convolutions(capability, models):
    """All that these networks launch in bf16, under each tiling, at the papers' batch and image size."""
    target = GPUTarget("cuda", capability, 32)
    no_device = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(no_device)
    triton.AsyncCompileMode = lambda pool, ignore_errors, real=triton.AsyncCompileMode: real(pool)
    kernels, seen = (convolution.convolution_kernel, convolution.convolution_grad_kernel, update.update_kernel), set()
    for model, tiling in itertools.product(models, tilings_for(torch.bfloat16)):
        slot = slot_of(model, tiling, (64, 3, 32, 32), torch.bfloat16)
        with compiling_on(os.cpu_count()):
            slot.forward(slot.inputs, 0)
            slot.backward(0.1)
            slot.evaluate(slot.evaluation_inputs, slot.evaluation_logits.clone())
        for compiled in (x for kernel in kernels for x in kernel.device_caches[0][0].values() if x not in seen):
            seen.add(compiled)
            names, constants = compiled.src.fn.arg_names, compiled.src.constants
            channels = constants[names.index("window"), Window._fields.index("C")] if "window" in names else 0
            yield {"model": model, "tiling": tiling, "channels": int(channels), **report(compiled)}


if __name__ == "__main__":
    capability, *models = sys.argv[1:]
    rows = convolutions(int(capability), models) if models else (usage(*v, int(capability)) for v in variants())
    for row in rows:
        print(json.dumps(row), flush=True)
