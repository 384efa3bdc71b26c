"""Turn every document into token ids, in the files that Megatron or datatrove reads."""
