"""Reading what older versions stored. This module imports nothing, so that `sketchax report` loads no JAX."""
