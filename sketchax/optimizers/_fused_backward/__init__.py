"""The update inside the backward pass: each weight is updated as soon as its gradient is complete."""
