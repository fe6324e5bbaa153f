// The parts of the ID model that torch_fuser.Fusion does not reach. The rest is tested through it.
#include "id_model/id_model.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "id_model/validator.h"
#include "ir/ops.h"
#include "scheduler/tools/inlining.h"
#include "support/error.h"
#include "test_fusion.h"

namespace fuser {
namespace {

using testing::Contains;
using testing::ElementsAre;
using IdModel = TestFusion;

TEST_F(IdModel, AGatheredAxisIsNotMapped) {
  Tensor* table = input({8, 5});
  Tensor* rows = gather(table, {8, 5}, {{.index = input({8, 1}, DType::Int64)}, {.axis = 1}});
  output(rows);
  const IdGraph graph = buildGraph(fusion, Mapping::Permissive);
  EXPECT_FALSE(graph.mapped(table->logical[0], rows->logical[0]));
  EXPECT_TRUE(graph.mapped(table->logical[1], rows->logical[1]));
  validateGraphs(fusion);
}

TEST_F(IdModel, ASelfMappingIsFoundAndTheTensorIsRecomputed) {
  Tensor* y = sine(input({4, 4}));
  output(y);
  EXPECT_FALSE(findSelfMapping(fusion, buildGraph(fusion, Mapping::Exact)));
  fusion.stores.clear();
  output(math(Math::Add, {y, permute(y, {1, 0})}));
  const auto found = findSelfMapping(fusion, buildGraph(fusion, Mapping::Exact));
  ASSERT_TRUE(found);
  EXPECT_EQ(found->tensor, y);
  EXPECT_GE(run().executed[Math::Sin], 2 * 16);
}

TEST_F(IdModel, EveryTransformCanBeReplayed) {
  Tensor* first = copy(input({6, 4}));
  Tensor* second = copy(first);
  for (const TransformSpec& spec :
       std::vector<TransformSpec>{{.kind = TransformKind::Split, .factor = 4},
                                  {.kind = TransformKind::Resize, .factor = 3, .offset = 1},
                                  {.kind = TransformKind::Merge},
                                  {.kind = TransformKind::Swizzle, .factor = 1},
                                  {.kind = TransformKind::Swizzle2D}}) {
    const bool unary = spec.kind == TransformKind::Split || spec.kind == TransformKind::Resize;
    const auto apply = [&](Tensor* tensor, const TransformSpec& like) {
      return tensor->derive(like, unary ? Domain{tensor->logical[0]} : tensor->logical).back();
    };
    const Id* original = apply(first, spec);
    const Id* replayed = apply(second, *first->transforms.back());
    EXPECT_EQ(original->extent, replayed->extent) << toString(spec);
    EXPECT_TRUE(buildGraph(fusion, Mapping::Exact).mapped(original, replayed)) << toString(spec);
  }
}

TEST_F(IdModel, DomainsCompareInEitherOrder) {
  Tensor* tensor = reshape(input({3, 20}), {3, 4, 5});
  tensor->merge(0, 1);
  EXPECT_TRUE(compareDomains(*tensor, tensor->root, tensor->loop).empty());
  EXPECT_TRUE(compareDomains(*tensor, tensor->loop, tensor->root).empty());
  const Domain part = {tensor->loop[0]};
  EXPECT_THAT(compareDomains(*tensor, tensor->logical, part).onlyInFirst,
              ElementsAre(tensor->logical[2]));
  EXPECT_FALSE(compareDomains(*tensor, part, tensor->logical).onlyInSecond.empty());
}

TEST_F(IdModel, AnExtraBroadcastIsFoundOnlyIfBroadcastsCount) {
  Tensor* tensor = copy(input({6}));
  Id* extra = tensor->addExtraId(*input({1})->logical[0]);
  tensor->setLoopDomain({tensor->logical[0], extra});
  EXPECT_TRUE(compareDomains(*tensor, tensor->logical, tensor->loop).empty());
  EXPECT_THAT(
      compareDomains(*tensor, tensor->logical, tensor->loop, Broadcasts::Count).onlyInSecond,
      ElementsAre(extra));
}

TEST_F(IdModel, AllIdsIncludeThoseThatDescendOnlyFromAnExtraOne) {
  Tensor* tensor = copy(input({6}));
  tensor->setLoopDomain({tensor->logical[0], tensor->addExtraId(*input({12})->logical[0])});
  tensor->split(1, 4);
  Id* between = tensor->loop[1];
  tensor->split(1, 2);
  EXPECT_THAT(tensor->allIds(), Contains(between));
}

TEST_F(IdModel, AConsumerKnowsHowFarItsProducersAreInlined) {
  Tensor* producer = sine(input({2, 3, 4}));
  Tensor* consumer = sine(producer);
  output(consumer);
  inlineAt(*producer, 2);
  EXPECT_EQ(consumer->producerPosition(), 2);
  EXPECT_THROW(consumer->split(1, 2), UserError);
  consumer->split(2, 2);
}

TEST_F(IdModel, TheValidatorCanFail) {
  Tensor* consumer = copy(input({4}));
  output(consumer);
  consumer->split(0, 2);
  validateGraphs(fusion);
  // The naive construction honours a false claim that the real one has no reason to look at.
  consumer->loop[0]->cloneOf = consumer->loop[1];
  EXPECT_THROW(validateGraphs(fusion), InternalError);
}

}  // namespace
}  // namespace fuser
