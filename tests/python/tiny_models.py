"""Small Transformers models with random weights."""

import copy

import tokenizers
import torch
import transformers

WORDS = ["<unk>", *(f"w{i}" for i in range(199))]


def llama():
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=96,
        intermediate_size=200,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=len(WORDS),
        n_embd=96,
        n_layer=2,
        n_head=4,
        n_positions=64,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"head_dim": 256, "query_pre_attn_scalar": 400, "sliding_window": 6}
CAPS = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}
LONGCAT = {"num_layers": 1, "num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128}
LONGCAT |= {"n_routed_experts": 2, "zero_expert_num": 30, "moe_topk": 32}
LONGCAT |= {"ffn_hidden_size": 128, "expert_ffn_hidden_size": 128}
DECODERS = {
    "llama": ("Llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}),
    "biased": ("Llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "mistral": ("Mistral", {"sliding_window": 7, "head_dim": 24}),
    "qwen2": ("Qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 64, "tie_word_embeddings": True, "rope_parameters": YARN}),
    "phi3": ("Phi3", {"pad_token_id": 0, "sliding_window": 11}),
    "gemma": ("Gemma", {"head_dim": 40, "initializer_range": 0.05}),
    "gemma2": ("Gemma2", GEMMA | CAPS | {"attn_implementation": "eager"}),
    "gemma3": ("Gemma3Text", GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "falcon": ("Falcon", {}),
    "mixtral": ("Mixtral", {"num_local_experts": 2}),
    "mamba": ("Mamba", {"time_step_rank": 64}),
    "laguna": ("Laguna", {"num_experts": 8, "moe_intermediate_size": 32}),
    "rwkv": ("Rwkv", {"rescale_every": 1}),
    "xlstm": ("xLSTM", {"num_heads": 2}),
    "longcat": ("LongcatFlash", LONGCAT),
}


def decoder(kind="llama", **changes):
    """With weights so large that every part of a layer matters."""
    family, settings = DECODERS[kind]
    sizes = {"vocab_size": len(WORDS), "hidden_size": 128, "intermediate_size": 320}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"max_position_embeddings": 1024, "eos_token_id": None, "initializer_range": 0.1}
    config = getattr(transformers, f"{family}Config")(**copy.deepcopy(sizes | settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model
