"""The TransformerLens half of interpret.py, which runs it in that library's environment. Not a benchmark by itself."""

import json
import sys
import time
from pathlib import Path
from typing import Any


def sweep(model: Any, case: dict[str, list[str]]) -> dict[str, Any]:
    import torch
    from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

    clean, corrupted = (model.to_tokens(case[key], prepend_bos=False) for key in ("clean", "corrupted"))
    answers = torch.tensor([[model.to_single_token(t) for t in case[key]] for key in ("answer", "against")]).T

    def difference(logits: Any) -> Any:
        right, wrong = logits[:, -1].gather(1, answers).T
        return (right - wrong).mean()

    model(clean)  # warm up
    started = time.perf_counter()
    _, cache = model.run_with_cache(clean)
    patched = get_act_patch_attn_head_out_all_pos(model, corrupted, cache, difference)
    return {"seconds": time.perf_counter() - started, "patched": patched.tolist()}


def attribute(model: Any, case: dict[str, list[str]]) -> dict[str, Any]:
    _, cache = model.run_with_cache(model.to_tokens(case["clean"][0], prepend_bos=False))
    tokens = {"tokens": case["answer"][0], "incorrect_tokens": case["against"][0], "pos_slice": -1}
    heads = cache.logit_attrs(cache.stack_head_results(pos_slice=-1), **tokens)
    mlps = cache.logit_attrs(cache.decompose_resid(mode="mlp", incl_embeds=False, pos_slice=-1), **tokens)
    return {"heads": heads.reshape(model.cfg.n_layers, -1).tolist(), "mlps": mlps.flatten().tolist()}


def main(result: Path) -> None:
    import torch
    from transformer_lens.model_bridge import TransformerBridge

    torch.set_grad_enabled(False)
    request = json.load(sys.stdin)
    model = TransformerBridge.boot_transformers(request["model"], device="cpu")
    results = {name: sweep(model, case) for name, case in request["cases"].items()}
    # Its attribution needs the norms folded in. Value biases stay with their heads, as ours do.
    model.enable_compatibility_mode(disable_warnings=True, fold_value_biases=False)
    for name, case in request["cases"].items():
        results[name] |= attribute(model, case)
    result.write_text(json.dumps(results))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(Path(sys.argv[1]))
    else:
        print("This is run by benchmarks/interpret.py.")
