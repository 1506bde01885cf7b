"""Every op gives its reference's result, whatever the dtype, layout or size."""
