// What the segment primitives share.
#pragma once

#include "primitives/indexing.h"

namespace mi {

Fault offsets_fault(const std::string& op, const Tensor& offsets, int64_t limit);

// The dimensions of the data that an operand spans: all of them if it has their rank, and otherwise
// the batch dimensions and the axis.
DimSet side_dims(int side_rank, int rank, int axis, int batch_dims);

// Such an operand for a job: spread over `shape`, but with `length` along the axis, which goes
// last.
Tensor side_view(const Tensor& side, Dims shape, int64_t length, int axis, int batch_dims);

// Gives the rank of `data` to an operand that has only the batch dimensions and the axis.
array along_entries(const array& side, const array& data, int axis, int batch_dims,
                    const Call& call);

}  // namespace mi
