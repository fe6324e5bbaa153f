#include "torch/declined.h"

#include <c10/util/Exception.h>

#include <atomic>

#include "support/options.h"

namespace fuser {
namespace {

constexpr size_t kMostQuotedBytes = 4000;

std::atomic<int> expectations{0};

}  // namespace

void reportDeclined(std::string_view program, std::string_view reason) {
  countDeclined();
  TORCH_CHECK(expectations > 0 || !strictEnabled(), "torch_fuser declined this program: ", reason,
              "\n", program.substr(0, kMostQuotedBytes));
}

void countDeclined() { ++stats().declined; }
void beginExpectingDeclined() { ++expectations; }
void endExpectingDeclined() { --expectations; }

}  // namespace fuser
