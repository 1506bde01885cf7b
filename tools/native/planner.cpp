// The launch planner as a C function, for callers that have no MLX.
#include "testing/plan_json.h"
#include "testing/wire.h"

extern "C" const char* plan_as_json(const int64_t* job, int slots) {
  thread_local std::string json;
  json = mi::gpu::to_json(mi::gpu::plan(mi::wire::decode(job, nullptr), slots));
  return json.c_str();
}
