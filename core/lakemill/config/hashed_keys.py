"""Which keys enter a fingerprint, so that adding a key to the config changes no stored fingerprint.

The first release hashed every key of these sections, even at its default, and users' checkpoints and tokenizers are
stored under those hashes. Any other key is hashed only while it differs from its default. So a new key needs no entry
here, and its default must keep the behaviour that came before it. Neither this table nor a default may ever change.
"""

ALWAYS_HASHED: dict[str, frozenset[str]] = {
    section: frozenset(keys.split())
    for section, keys in {
        "Curate": """
            filters gopher languages custom_filters dedup redact_pii decontaminate decontaminate_words exclude
            max_dropped_share validation_fraction
        """,
        "Gopher": """
            min_words max_words min_word_length max_word_length max_hash_ratio max_ellipsis_ratio max_bullet_lines
            max_ellipsis_lines min_alphabetic_words min_stop_words stop_words max_duplicate_paragraphs
            max_duplicate_paragraph_characters max_duplicate_lines max_duplicate_line_characters max_top_2gram
            max_top_3gram max_top_4gram max_duplicate_5gram max_duplicate_6gram max_duplicate_7gram max_duplicate_8gram
            max_duplicate_9gram max_duplicate_10gram
        """,
        "Tokenizer": "vocab_size from_ sample_megabytes edition",
        "Model": "family layers hidden heads kv_heads ffn_hidden rope_base tie_embeddings from_",
        "Train": """
            steps seq_len global_batch micro_batch lr warmup_steps decay min_lr_ratio betas weight_decay grad_clip seed
            dropout precision device recompute reader checkpoint_every keep_checkpoints validate_every
            validation_batches compile cuda_graphs launcher
        """,
        "Parallel": "tensor pipeline data context sequence zero schedule",
        "Evaluate": "max_megabytes_per_source prompts head_scores",
        "Gate": "max_source_regression confidence",
        "Cluster": "image nodes cpus memory_gib start_minutes",
        "Kubernetes": "context namespace env_from node_selector tolerations",
    }.items()
}
