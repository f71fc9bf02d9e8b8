# Low-rank adapters on a frozen base (docs/models.md).
name: lora
r: 16
alpha: 32
# The one setting whose numbers may depend on the sharding.
dropout: 0.0
# all-linear: every linear layer in the blocks, except routers and experts. Or a list, such as [q_proj,v_proj].
target_modules: all-linear
# Train the embeddings and the head too, for tokens that the base has but never learnt. Added tokens turn it on.
train_embeddings: false
