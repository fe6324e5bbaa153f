// Finding the plan for a call: by its exact signature, else by guards, else by compiling.
#include "runtime/executable.h"

#include <array>
#include <bit>
#include <deque>
#include <exception>
#include <map>
#include <mutex>

#include "runtime/fork_guard.h"
#include "runtime/overlap.h"
#include "runtime/plan.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr size_t kMostPlans = 128;
constexpr size_t kMostSignatures = 256;

// A plan, or the reason that there is none, and the calls that it holds for.
struct CacheEntry {
  std::shared_ptr<Plan> plan = std::make_shared<Plan>();
  std::optional<Binding> binding;
  std::exception_ptr failure;
  std::vector<bool> dynamic;  // the entries of the signature that were allowed to be symbols
  std::vector<int> written;   // positions among the tensors

  bool argumentsMatch(const Call& call) const {
    return std::ranges::all_of(plan->sizes.pinnedArguments(), [&](const auto& pinned) {
      const Number given = plan->arguments[pinned.first].read(call);
      return std::bit_cast<uint64_t>(toDouble(given)) ==
                 std::bit_cast<uint64_t>(toDouble(pinned.second)) &&
             (given == pinned.second || std::holds_alternative<double>(given));
    });
  }

  std::optional<std::vector<int64_t>> match(const Call& call, const Signature& signature) const {
    auto values = binding ? binding->solve(signature, plan->sizes) : std::nullopt;
    if (!values || !argumentsMatch(call)) return std::nullopt;
    for (const Expr& guard : plan->sizes.guards()) {
      if (evaluate(guard, plan->sizes, *values) == 0) return std::nullopt;
    }
    return values;
  }
};

}  // namespace

struct Executable::State {
  struct Known {
    std::shared_ptr<const CacheEntry> entry;
    std::shared_ptr<const BoundPlan> bound;
  };
  struct History {
    Signature first;
    std::vector<bool> dynamic;
  };

  std::shared_ptr<const Program> program;
  std::mutex mutex;
  std::map<Signature, Known> known;
  std::deque<std::shared_ptr<const CacheEntry>> entries;  // the newest first
  std::map<std::vector<int64_t>, History> histories;      // by the dtypes and ranks

  History& historyOf(const Call& call, const Signature& signature) {
    std::vector<int64_t> kinds;
    for (const TensorArgument& tensor : call.tensors) {
      appendAll(kinds,
                std::array<int64_t, 2>{static_cast<int64_t>(tensor.dtype), count(tensor.sizes)});
    }
    if (histories.size() >= kMostPlans) histories.clear();
    History& history = histories[kinds];
    if (history.first.empty()) history = {signature, declaredDynamic(*program, call)};
    return history;
  }

  // Sizes are constants until they are seen to change.
  std::vector<bool> observedDynamic(const Call& call, const Signature& signature) {
    History& history = historyOf(call, signature);
    for (int i = 0; i < count(signature); ++i) {
      if (signature[i] != history.first[i]) history.dynamic[i] = true;
    }
    return history.dynamic;
  }

  std::shared_ptr<const CacheEntry> make(const Call& call, const Signature& signature,
                                         const std::vector<bool>& dynamic) const {
    auto entry = std::make_shared<CacheEntry>(CacheEntry{.dynamic = dynamic});
    Plan& plan = *entry->plan;
    Fusion fusion(plan.sizes);
    const Binding& binding = entry->binding.emplace(call, signature, dynamic, fusion);
    plan.arguments = binding.arguments;
    try {
      translate(*program, fusion, binding.tensors, binding.scalars);
      for (const Store& store : fusion.stores) {
        const Buffer& buffer = fusion.buffers[store.layout.buffer];
        if (buffer.role == Buffer::Role::Input) appendUnique(entry->written, buffer.position);
      }
      compile(fusion, *program, *call.target, plan);
    } catch (const std::logic_error& error) {
      // Nobody but us has written a schedule here, so one that is not valid is our fault too.
      entry->failure = std::make_exception_ptr(InternalError(error.what()));
    } catch (const std::runtime_error&) {
      entry->failure = std::current_exception();
    }
    return entry;
  }

  // Of those that hold, the one with the fewest symbols. If `dynamic` is given, it must have those.
  std::shared_ptr<const CacheEntry> best(const Call& call, const Signature& signature,
                                         const std::vector<bool>* dynamic = nullptr) const {
    const auto symbols = [](const auto& entry) { return entry->plan->sizes.symbols().size(); };
    std::shared_ptr<const CacheEntry> found;
    for (const auto& each : entries) {
      const bool better = !found || symbols(each) < symbols(found);
      if (better && (dynamic == nullptr || each->dynamic == *dynamic) &&
          each->match(call, signature))
        found = each;
    }
    return found;
  }

  Known remember(const std::shared_ptr<const CacheEntry>& entry, const Call& call,
                 const Signature& signature) {
    if (!contains(entries, entry)) entries.push_front(entry);
    if (entries.size() > kMostPlans) entries.pop_back();
    const std::optional<std::vector<int64_t>> values = entry->match(call, signature);
    if (!values) throw InternalError("a plan does not hold for the call that it was made for");
    if (known.size() >= kMostSignatures) known.clear();
    return known[signature] = {entry, entry->failure ? nullptr : bindPlan(entry->plan, *values)};
  }

  Known find(const Call& call, const Signature& signature) {
    const ForkGuard guard;
    const std::scoped_lock lock(mutex);
    const auto found = known.find(signature);
    if (found != known.end() && found->second.entry->argumentsMatch(call)) return found->second;
    std::shared_ptr<const CacheEntry> entry = best(call, signature);
    if (!entry) entry = make(call, signature, observedDynamic(call, signature));
    return remember(entry, call, signature);
  }

  Known precompile(const Call& call, const Signature& signature) {
    const ForkGuard guard;
    const std::vector<bool> declared = declaredDynamic(*program, call);
    std::unique_lock lock(mutex);
    historyOf(call, signature);
    std::shared_ptr<const CacheEntry> entry = best(call, signature, &declared);
    if (!entry) {
      lock.unlock();  // other threads are precompiling other sizes
      entry = make(call, signature, declared);
      lock.lock();
    }
    return remember(entry, call, signature);
  }
};

Executable::Executable(std::shared_ptr<const Program> program) : state_(std::make_unique<State>()) {
  state_->program = std::move(program);
}

Executable::~Executable() = default;

std::shared_ptr<const BoundPlan> Executable::prepare(const Call& call, Occasion occasion) {
  thread_local Signature signature;
  writeSignature(call, signature);
  State::Known known = occasion == Occasion::Run ? state_->find(call, signature)
                                                 : state_->precompile(call, signature);
  if (known.entry->failure) std::rethrow_exception(known.entry->failure);
  requireNoOverlap(call.tensors, known.entry->written);
  return std::move(known.bound);
}

}  // namespace fuser
