"""Generation with the fused decoder, for the Llama family."""
