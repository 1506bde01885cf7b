// What the segment primitives share.
#pragma once

#include "primitives/indexing.h"

namespace mi {

Fault offsets_fault(const std::string& op, const Tensor& offsets, int64_t limit);

// Gives the rank of `data` to an operand that has only the batch dimensions and the axis.
array along_entries(const array& side, const array& data, int axis, int batch_dims,
                    const Call& call);

}  // namespace mi
