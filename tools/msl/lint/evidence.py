"""What our kernels use beyond the headers in MLX's wheel, and why Apple's compiler accepts it.

A row needs a section of Apple's specification (numbered as in version 4.1) or a public kernel that
builds as Metal 3.1 or older. Where neither exists, rewrite the kernel instead.
"""

EVIDENCE = {
    "1.5.1 and 1.5.2: overloading and templates are those of C++14": [
        "operator!= in namespace",
        "CXXOperatorCallExpr: '!='",
        "TypeAliasTemplateDecl in namespace",
    ],
    "2.1, 2.2 and 2.6: scalar, vector and atomic types": [
        "integer literal with suffix u",
        "library name uchar",
        "library name uchar4",
        "library name ushort4",
        "library name atomic_uint",
    ],
    "2.8: a buffer may hold arrays of arrays, inside structs": ["FieldDecl of type T [] []"],
    "4: any pointer may be `device`. MLX returns `device` references and `thread` pointers": [
        "result of type device T *",
    ],
    "4.4: `threadgroup` variables. Clang drops MLX's, because it does not know [[kernel]]": [
        "variable in function of type threadgroup T []",
        "variable in function of type threadgroup T",
    ],
    "5.1: `kernel` is the same as MLX's [[kernel]]": [
        "DeviceKernelAttr",
        "DeviceKernelAttr: kernel",
    ],
    "6.4: integer functions": ["library name ctz", "library name mulhi", "library name popcount"],
    "6.10.2: simdgroup functions, since Metal 2.1": [
        "library name simd_ballot",
        "library name simd_vote",
    ],
    "2.9 declares plain and scoped enums. PyTorch's MPS kernels (GridSampler.h, EmbeddingBag.h) "
    "give them an underlying type, and read them from `constant` structs": [
        "keyword enum",
        "EnumDecl in namespace",
        "EnumDecl: class",
        "EnumDecl of type T",
        "EnumConstantDecl in namespace",
        "EnumConstantDecl of type T",
    ],
    "PyTorch's aten/src/ATen/native/mps/kernels/EmbeddingBag.metal": [
        "variable in function of type constant T &",
    ],
    "MLX's arg_reduce.metal, which is in its repository but not in its wheel": [
        "CXXOperatorCallExpr: '='",
        "struct copied to thread",
        "struct copied to threadgroup",
        "struct copied from threadgroup",
    ],
    "MLX's rope.metal": ["library name exp2"],
    "MLX's steel/attn/mma.h, which its attention kernels use": ["library name simd_shuffle_xor"],
    "MLX's steel/gemm/mma.h, whose `load` deduces a SrcPtrType in either address space": [
        "TemplateArgument of type device T *",
        "TemplateArgument of type threadgroup T *",
    ],
    # wgpu's CI gives the files in that folder to Apple's compiler.
    "wgpu's naga/tests/out/msl/wgsl-control-flow.msl": [
        *("keyword switch", "keyword case", "keyword default", "keyword continue"),
        *("SwitchStmt", "CaseStmt", "DefaultStmt", "ContinueStmt"),
        "UsingDecl in namespace",
    ],
    "wgpu's naga/tests/out/msl/wgsl-int64.msl": [
        "integer literal with suffix ul",
        "struct copied from device",
        "struct copied to device",
    ],
    "1.6.3: a pragma that turns off contraction": ["#pragma STDC FP_CONTRACT OFF"],
}
