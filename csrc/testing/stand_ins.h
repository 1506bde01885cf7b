#pragma once

#include <nanobind/nanobind.h>

namespace mi {

// Defines the functions with which tests hand the jobs of CPU streams to other executors.
void define_stand_ins(nanobind::module_ module);

}  // namespace mi
