"""Dataset readers, shards and the sample plan. Free of torch, so reader processes start fast."""
