"""Puts gemmgen's experts into a transformers Qwen3-MoE, and compares logits and gradients."""

import copy

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from examples.experts import Experts
from examples.fused_experts import FusedExperts

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
config = Qwen3MoeConfig(
    vocab_size=500,
    hidden_size=64,
    moe_intermediate_size=48,
    num_experts=16,
    num_experts_per_tok=2,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.2,
    experts_implementation="eager",
)
theirs = Qwen3MoeForCausalLM(config).to(device)

for kind in (Experts, FusedExperts):
    ours = copy.deepcopy(theirs)
    for layer in ours.model.layers:
        layer.mlp.experts = kind(layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj)

    # With three tokens, most experts get none.
    for shape in ((4, 100), (1, 3)):
        tokens, results = torch.randint(config.vocab_size, shape, device=device), []
        for model in (theirs, ours):
            model.zero_grad()
            output = model(tokens, labels=tokens)
            output.loss.backward()
            gradients = {name: x.grad for name, x in model.named_parameters()}
            results.append({"logits": output.logits, **gradients})
        torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)
        idle = (ours.model.layers[0].mlp.experts.down_proj.grad == 0).flatten(1).all(1).sum()
        print(f"{kind.__name__}, {tokens.numel()} tokens, {idle} idle experts: the same results")
