"""Transformers' architectures at tiny sizes, with weights that make each linear layer matter."""

import inspect

import torch
import transformers
from transformers.pytorch_utils import Conv1D

# Wide enough to take any precision without `replace_all`, and for several blocks of scales.
WIDTH, INNER, HEADS, HEAD = 128, 256, 2, 64
VOCABULARY, LENGTH, IMAGE, PATCH, EXPERTS = 251, 12, 32, 8, 4
PATCHES = (IMAGE // PATCH) ** 2
IMAGE_TOKEN = VOCABULARY - 1

# Decoders are dense, of experts, or recurrent. Bare models take images, sound, or images and text.
_FAMILIES = {
    "AutoModelForMaskedLM": """
        albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra
        ernie esm flaubert layoutlm longformer luke megatron-bert mobilebert modernbert mpnet
        nystromformer rembert roberta roberta-prelayernorm roformer xlm xlm-roberta xlm-roberta-xl
    """,
    "AutoModelForCausalLM": """
        apertus arcee biogpt bloom codegen cohere cohere2 ctrl diffllama ernie4_5 exaone4 falcon
        gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neo gpt_neox gptj granite helium
        llama ministral mistral mpt nemotron olmo olmo2 olmo3 openai-gpt opt persimmon phi phi3
        qwen2 qwen3 seed_oss smollm3 stablelm starcoder2 xglm

        deepseek_v2 deepseek_v3 dots1 ernie4_5_moe glm4_moe gpt_oss granitemoe granitemoeshared
        hunyuan_v1_moe jetmoe llama4_text minimax mixtral olmoe phimoe qwen2_moe qwen3_moe

        bamba falcon_h1 falcon_mamba granitemoehybrid jamba lfm2 mamba mamba2 qwen3_next
        recurrent_gemma rwkv zamba2
    """,
    "AutoModelForSeq2SeqLM": """
        bart blenderbot blenderbot-small led longt5 m2m_100 marian mbart mt5 mvp nllb-moe pegasus
        pegasus_x plbart switch_transformers t5 t5gemma umt5
    """,
    "AutoModel": """
        beit convnext convnextv2 data2vec-vision deit dinov2 dinov2_with_registers dinov3_vit dpt
        focalnet ijepa segformer swin swinv2 vit vit_msn yolos

        audio-spectrogram-transformer data2vec-audio hubert moonshine sew speech_to_text unispeech
        unispeech-sat wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm whisper

        altclip chinese_clip clip git siglip
    """,
    "AutoModelForImageTextToText": "blip gemma3 llava paligemma vipllava",
}
ARCHITECTURES = {name: auto for auto, names in _FAMILIES.items() for name in names.split()}

_SIZES = {
    """
        hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim
        input_embedding_size output_embedding_size projection_dim entity_emb_size lru_width
        output_hidden_size intra_bottleneck_size attention_hidden_size q_lora_rank kv_lora_rank
    """: WIDTH,
    """
        intermediate_size d_ff dff ffn_dim hidden_dim n_inner encoder_ffn_dim decoder_ffn_dim
        moe_intermediate_size shared_expert_intermediate_size mamba_d_ssm
        shared_intermediate_size intermediate_size_mlp
    """: INNER,
    """
        num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads
        encoder_attention_heads decoder_attention_heads encoder_num_attention_heads
        decoder_num_attention_heads linear_num_key_heads linear_num_value_heads
    """: HEADS,
    """
        head_dim d_kv kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim mamba_d_head
        linear_key_head_dim linear_value_head_dim query_pre_attn_scalar
    """: HEAD,
    """
        num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers
        decoder_layers encoder_num_hidden_layers decoder_num_hidden_layers
    """: 2,
    # Each token goes to every expert, or rounding would change the router's choice.
    """
        num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok moe_k
        moe_topk
    """: EXPERTS,
    "n_group n_groups topk_group first_k_dense_replace n_shared_experts": 1,
    "layer_scale_init_value": 0.5,
    "state_size mamba_d_state chunk_size mamba_chunk_size rotary_dim attention_window": 16,
    "vocab_size decoder_vocab_size entity_vocab_size": VOCABULARY,
    "image_token_index image_token_id": IMAGE_TOKEN,
    "mamba_n_heads": INNER // HEAD,
    "image_size": IMAGE,
    "patch_size": PATCH,
    "mm_tokens_per_image image_seq_length": PATCHES,
    "use_cache use_mamba_kernels": False,
}
_SMALL = {key: value for keys, value in _SIZES.items() for key in keys.split()}

_STAGES = {"depths": [1, 1], "patch_size": 4}
_CONVNEXT = _STAGES | {"hidden_sizes": [64, WIDTH], "num_stages": 2}
_SWIN = _STAGES | {"embed_dim": 64, "num_heads": [2, 2], "window_size": 4}
# What no rule gives.
_SETTINGS = {
    "convnext": _CONVNEXT,
    "convnextv2": _CONVNEXT,
    "focalnet": _STAGES | {"embed_dim": 64, "hidden_sizes": [64, WIDTH]},
    "swin": _SWIN,
    "swinv2": _SWIN,
    "segformer": {"depths": [1] * 4, "hidden_sizes": [64] * 4, "num_attention_heads": [2] * 4},
    "yolos": {"image_size": [IMAGE, IMAGE]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "mobilebert": {"embedding_size": 64},
    "codegen": {"n_head": 4},
    "phimoe": {"num_local_experts": 2, "num_experts_per_tok": 2, "router_jitter_noise": 0.0},
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2": {"full_attn_idxs": [1]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "switch_transformers": {"num_experts": 1, "num_sparse_encoder_layers": 1},
    "nllb-moe": {"num_experts": 2, "encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "whisper": {"max_source_positions": LENGTH},
    "audio-spectrogram-transformer": {"max_length": 32, "num_mel_bins": 32},
    "vipllava": {"vision_feature_layers": [-2, -1]},
}
# The shapes of spectrograms. Other models of sound take samples.
_SOUND = {
    "audio-spectrogram-transformer": (32, 32),
    "speech_to_text": (4 * LENGTH, 80),
    "wav2vec2-bert": (LENGTH, 160),
    "whisper": (80, 2 * LENGTH),
}


def _small_settings(config):
    """Those of `config`'s arguments that say how large it is, and its parts' too."""
    settings = {}
    for key in inspect.signature(type(config)).parameters:
        value = getattr(config, key, None)
        if isinstance(value, transformers.PreTrainedConfig):
            kind = {"model_type": value.model_type} if value.model_type else {}
            settings[key] = _small_settings(value) | kind
        elif key in _SMALL:
            settings[key] = _SMALL[key]
        elif key.endswith("_token_id") and isinstance(value, int) and value >= IMAGE_TOKEN:
            settings[key] = 1
        elif key == "conv_dim":
            settings[key] = [HEAD] * len(value)
    return settings


def is_linear(module):
    return isinstance(module, torch.nn.Linear | Conv1D)


def matrix(layer):
    """A plain layer's weight as (out_features, in_features), to read or to write."""
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()


def build(name):
    """In FP32 and evaluation mode, with values that bf16 holds exactly."""
    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**_small_settings(kind()) | _SETTINGS.get(name, {}))
    model = getattr(transformers, ARCHITECTURES[name]).from_config(config).eval()
    tables = {x.weight for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    for layer in filter(is_linear, model.modules()):
        if layer.weight not in tables:
            # Rows of unlike sizes, so that one row's scale does not serve for another.
            n, k = matrix(layer).shape
            matrix(layer).copy_(torch.randn(n, k) * (0.25 + 0.5 * torch.rand(n, 1)) * k**-0.5)
        if layer.bias is not None:
            layer.bias.detach().normal_(std=0.05)
    for key, parameter in model.named_parameters():
        if "experts" in key and parameter.dim() == 3:
            parameter.detach().normal_(std=0.5 * WIDTH**-0.5)
    return model.bfloat16().float()


def inputs_for(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    tokens = torch.randint(5, IMAGE_TOKEN, (2, LENGTH))
    inputs = {"input_ids": tokens, "pixel_values": torch.randn(2, 3, IMAGE, IMAGE)}
    if getattr(config, "image_token_id", None) == IMAGE_TOKEN:
        inputs["input_ids"] = torch.cat([torch.full((2, PATCHES), IMAGE_TOKEN), tokens], 1)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens.flip(1)
    sound = torch.randn(2, *_SOUND.get(config.model_type, (4000,)))
    inputs |= {"input_values": sound, "input_features": sound}
    return {
        key: x.bfloat16().float() if x.is_floating_point() else x
        for key, x in inputs.items()
        if key in takes
    }
