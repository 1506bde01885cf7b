#pragma once
namespace mi::gpu {
inline constexpr int kThreads = 256;
}
