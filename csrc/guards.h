// Raises faults at the places where values leave MLX. mlx_indexing/_faults.py lists those.
#pragma once

#include <nanobind/nanobind.h>

namespace mi {

void define_guards(nanobind::module_& module);

// The first op calls this, so that importing the package changes nothing in MLX.
void install_guards();

}  // namespace mi
