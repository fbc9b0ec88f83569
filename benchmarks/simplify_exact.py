"""Is `simplify` exact, and how much does it keep? Half of all filters are zeroed, and all is in float64.

python benchmarks/simplify_exact.py [--models FOLDER] [NAME ...]

Runs the timm and transformers architectures below, with random weights, or those in FOLDER's zoo.py and
cases.py. Each result is compared on new inputs at three other batch sizes and three other input sizes.
"""

import argparse
import functools
import time
from pathlib import Path

import torch
from masking import reference_models, zero_half

import netslim
from netslim.calls import call, map_tensors, rebatch, tensors
from netslim.graph.cost import count_parameters

TIMM = """
    res2net50_26w_4s resnest14d skresnet18 seresnet18 ecaresnet26t nf_resnet26 resnetv2_50x1_bit dla34 dpn68
    ese_vovnet19b_dw ghostnet_050 mixnet_s rexnet_100 repvgg_a0 mobileone_s0 fasternet_t0 inception_next_atto
    xception41 cspresnet50 convnextv2_atto poolformer_s12 mobilevit_xxs edgenext_xx_small efficientvit_b0
    pvt_v2_b0 deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224 levit_128s pit_ti_224 gmlp_ti16_224
"""
_SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TRANSFORMERS = {
    **{name: {"intermediate_size": 96} for name in ("roberta", "electra", "deberta-v2", "mpnet", "gpt_neox")},
    **{name: {"intermediate_size": 96, "num_key_value_heads": 2} for name in ("llama", "qwen2", "gemma")},
    "albert": {"intermediate_size": 96, "embedding_size": 32},
    "gpt2": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "t5": {"d_ff": 96, "d_kv": 16},
    "wav2vec2": {"intermediate_size": 96, "conv_dim": [32] * 7},
}


def from_timm(name):
    import timm

    size = 224 if any(word in name for word in ("224", "levit")) else 128
    return timm.create_model(name), (torch.randn(2, 3, size, size),)


def from_transformers(name):
    import transformers

    config = transformers.AutoConfig.for_model(name, **_SIZES, **TRANSFORMERS[name], use_cache=False)
    model = transformers.AutoModel.from_config(config)
    if name == "wav2vec2":
        return model, {"input_values": torch.randn(2, 4000)}
    inputs = {"input_ids": torch.randint(3, 99, (2, 12)), "attention_mask": torch.ones(2, 12).long()}
    inputs["attention_mask"][1, 9:] = 0
    return model, inputs | ({"decoder_input_ids": torch.randint(3, 99, (2, 6))} if name == "t5" else {})


@torch.no_grad()
def randomised(make):
    """Default initialisation has zero biases and layer scales, which would hide errors."""
    model, example = make()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and tensor.dim() == 1 and "freq" not in name:
            tensor.normal_(0, 0.2) if "bias" in name or "mean" in name else tensor.uniform_(0.5, 1.5)
    return model.eval(), example


def resized(x, batch, factor):
    """New inputs, with the positions scaled."""
    shape = [batch, *x.shape[1:]]
    for axis in {4: (2, 3), 3: (1,), 2: (1,)}[x.dim()]:
        shape[axis] = int(shape[axis] * factor)
    if x.is_floating_point():
        return torch.randn(shape, dtype=x.dtype)
    return x.repeat(batch, 2)[:batch, : shape[1]]


@torch.no_grad()
def worst_error(model, small, example):
    """The largest relative error, and how many of the inputs that the model takes were refused."""
    worst, refused = 0.0, 0
    for batch, factor in ((1, 1), (3, 1.5), (5, 1.1), (1, 0.5)):
        inputs = map_tensors(functools.partial(resized, batch=batch, factor=factor), example)
        try:
            expected = tensors(call(model, inputs))
        except Exception:
            continue
        try:
            pairs = zip(expected, tensors(call(small, inputs)), strict=True)
            worst = max(worst, *(float((a - b).abs().max() / a.abs().max()) for a, b in pairs))
        except netslim.NetslimError:
            refused += 1
    return worst, refused


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--models", type=Path)
    args = parser.parse_args()
    makers = {name: functools.partial(from_timm, name) for name in TIMM.split()}
    makers |= {name: functools.partial(from_transformers, name) for name in TRANSFORMERS}
    makers = {name: functools.partial(randomised, make) for name, make in makers.items()}
    makers = reference_models(args.models) if args.models else makers
    print(f"{'':32} {'kept':>6} {'error':>8} {'refused':>7} {'seconds':>7}")
    for name in args.names or makers:
        torch.manual_seed(0)
        model, example = makers[name]()
        model = zero_half(model).double()
        example = map_tensors(lambda x: x.double() if x.is_floating_point() else x, example)
        began = time.process_time()
        try:
            small = netslim.simplify(model, rebatch(example, 1))
        except netslim.NetslimError as error:
            print(f"{name:32} {error}")
            continue
        seconds, kept = time.process_time() - began, count_parameters(small) / count_parameters(model)
        error, refused = worst_error(model, small, example)
        print(f"{name:32} {kept:6.1%} {error:8.0e} {refused:7} {seconds:7.1f}")


if __name__ == "__main__":
    main()
