"""The one door for users' data: arrays, frames, weights and options."""
