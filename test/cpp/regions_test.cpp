#include "program/regions.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "program/op_table.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Operand use(int value) { return {Operand::Value{value}}; }

class Regions : public testing::Test {
 protected:
  int input(DType dtype = DType::Float) {
    graph.values.push_back({.kind = ValueKind::Tensor, .dtype = dtype});
    return count(graph.values) - 1;
  }
  int add(const std::string& op, const std::vector<int>& values) {
    OpGraph::Node node{.op = op, .results = {input()}, .device = "cuda:0"};
    for (const int value : values) node.operands.push_back(use(value));
    graph.nodes.push_back(node);
    return node.results[0];
  }
  int relu(int x) { return add("aten.relu.default", {x}); }
  int mul(int a, int b) { return add("aten.mul.Tensor", {a, b}); }
  int t(int x) { return add("aten.t.default", {x}); }
  int mm(int a, int b) {
    const int result = add("aten.mm.default", {a, b});
    graph.nodes.back().refusal = "cuBLAS is faster";
    return result;
  }
  void write(int destination, int source) {
    add("aten.copy_.default", {destination, source});
    graph.nodes.back().results.clear();
  }

  // "mm [relu mul] t": the steps, with the ops of each region in brackets.
  std::string steps(std::vector<int> outputs) {
    graph.outputs = std::move(outputs);
    partition = findRegions(graph);
    const auto name = [&](int node) { return OpDefinition{graph.nodes[node].op}.shortName(); };
    return join(partition.steps, " ", [&](const Partition::Step& step) {
      if (step.node >= 0) return name(step.node);
      const Region& region = partition.regions[step.region];
      return "[" + join(region.nodes, " ", name) + (region.written.empty() ? "]" : "]!");
    });
  }

  OpGraph graph;
  Partition partition;
};

TEST_F(Regions, OpsSinkToTheirReader) {
  const int x = input();
  const int gate = relu(mm(x, x));
  EXPECT_EQ(steps({mul(gate, mm(x, x))}), "mm mm [relu mul]");
  EXPECT_THAT(partition.unfused[0].reason, HasSubstr("cuBLAS is faster"));
}

TEST_F(Regions, OpsAreHoistedToThoseThatReadTheSameTensor) {
  const int saved = input();
  const int gradient = mm(saved, saved);
  const int first = mm(mul(gradient, saved), saved);
  const int second = mm(mul(gradient, relu(saved)), saved);
  EXPECT_EQ(steps({first, second}), "mm [mul relu mul] mm mm");
}

TEST_F(Regions, OperandsOfOneOpShareARegion) {
  const int x = input();
  const int q = relu(mm(x, x));
  EXPECT_EQ(steps({mm(q, relu(mm(x, x)))}), "mm mm [relu relu] mm");
}

TEST_F(Regions, ALeadingOpLeavesItsOperandsForItsReaders) {
  const int y = relu(input());
  const int product = add("aten.mm.default", {y, input()});
  const int gated = mul(product, mm(y, y));
  EXPECT_EQ(steps({gated}), "[relu mm] mm [mul]");
  graph.nodes[1].leads = true;
  EXPECT_EQ(steps({gated}), "[relu] mm [mm mul]");
}

TEST_F(Regions, ASpanStartsWithAFusedOp) {
  const int x = input();
  const int y = mul(relu(relu(x)), x);
  graph.nodes[1].startsSpan = true;
  EXPECT_EQ(steps({y}), "[relu] [relu mul]");
}

TEST_F(Regions, ARegionIsConvex) {
  const int y = relu(input());
  EXPECT_EQ(steps({mul(y, mm(y, y))}), "[relu] mm [mul]");
}

TEST_F(Regions, NothingMovesFar) {
  int x = input();
  const int early = relu(mm(x, x));
  for (int i = 0; i < 8; ++i) x = mm(x, x);
  EXPECT_EQ(steps({mul(early, x)}), "mm [relu] mm mm mm mm mm mm mm mm [mul]");
}

TEST_F(Regions, ViewsAreCopiedInAndStayOutsideAsOutputs) {
  const int view = t(input());
  const int y = t(relu(view));
  EXPECT_EQ(steps({mul(view, mm(y, y))}), "[t relu] t mm [t mul]");
}

TEST_F(Regions, AWideningCastIsRepeatedInsteadOfStored) {
  const int wide = add("aten._to_copy.default", {input(DType::BFloat16)});
  const int y = relu(wide);
  EXPECT_EQ(steps({mul(wide, mm(y, y))}), "[_to_copy relu] mm [_to_copy mul]");
}

TEST_F(Regions, EqualLayersHaveEqualText) {
  int x = input();
  for (int layer = 0; layer < 3; ++layer) x = mul(relu(mm(x, input())), input());
  EXPECT_EQ(steps({x}), "mm [relu mul] mm [relu mul] mm [relu mul]");
  EXPECT_EQ(partition.regions[0].program, partition.regions[2].program);
  EXPECT_EQ(partition.regions[0].program,
            "fuser 1\n%0 = tensor\n%1 = tensor\n%2 = aten.relu.default(%0)\n"
            "%3 = aten.mul.Tensor(%2, %1)\nreturn %3 float32\n");
}

TEST_F(Regions, NothingCrossesABarrierOrADevice) {
  const int x = input();
  const int before = relu(x);
  add("aten.add_.Tensor", {x, x});
  graph.nodes.back().barrier = true;
  const int after = mul(before, x);
  const int elsewhere = relu(input());
  graph.nodes.back().device = "cuda:1";
  EXPECT_EQ(steps({after, elsewhere}), "[relu] add_ [mul] [relu]");
}

TEST_F(Regions, AWriteJoinsItsSourceAndKeepsItsPlaceAmongReaders) {
  const int state = input();
  const int next = mul(state, mm(state, state));
  const int y = mm(next, next);
  write(t(state), next);
  EXPECT_EQ(steps({y, relu(state)}), "mm [mul t]! mm [relu]");
  EXPECT_THAT(partition.regions[0].written, ElementsAre(state));
  EXPECT_THAT(partition.regions[0].program, HasSubstr("write %3 = %2"));
}

TEST_F(Regions, AReadAfterAWriteIsInALaterRegion) {
  const int state = input();
  write(state, relu(state));
  EXPECT_EQ(steps({relu(state)}), "[relu]! [relu]");
}

// Runs random graphs on numbers that stand for tensors, before and after they are partitioned.
TEST_F(Regions, RandomGraphsKeepTheirMeaning) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    graph = {};
    std::vector<int> values = {input(), input(), input()};
    const auto any = [&] {
      return values[values.size() - 1 - random() % std::min(count(values), 9)];
    };
    for (int i = 0; i < 40; ++i) {
      const unsigned kind = random() % 12;
      const int a = random() % 5 == 0 ? values[random() % 3] : any();
      const int b = any();
      if (kind == 0) write(values[random() % 3], b);
      if (kind > 0) values.push_back(kind < 4 ? mm(a, b) : kind < 6 ? t(a) : mul(a, b));
      graph.nodes.back().barrier = kind == 1 && random() % 4 == 0;
    }
    steps({any(), any(), values[0], values[1], values[2]});

    const auto simulate = [&](const std::vector<Partition::Step>& order) {
      std::vector<int> base(graph.values.size(), -1);
      std::vector<uint64_t> memory(graph.values.size());
      for (int i = 0; i < 3; ++i) memory[base[i] = i] = i + 2;
      const auto operand = [&](int node, int i) {
        return graph.nodes[node].operands[i].as<Operand::Value>()->number;
      };
      const auto read = [&](int value) { return memory.at(base[value]); };
      const auto runNode = [&](int node) {
        const OpGraph::Node& n = graph.nodes[node];
        if (n.results.empty()) {
          memory.at(base[operand(node, 0)]) = read(operand(node, 1));
        } else if (n.operands.size() == 1) {
          base[n.results[0]] = base[operand(node, 0)];
        } else {
          memory[n.results[0]] = read(operand(node, 0)) * 31 + read(operand(node, 1)) * 17 + node;
          base[n.results[0]] = n.results[0];
        }
      };
      for (const Partition::Step& step : order) {
        if (step.node >= 0) {
          runNode(step.node);
          continue;
        }
        const Region& region = partition.regions[step.region];
        const Program program = parseProgram(region.program);
        std::vector<int> names = region.written;
        appendAll(names, region.tensors);
        const std::vector<int> before = base;
        for (const int node : region.nodes) {
          runNode(node);
          names.push_back(graph.nodes[node].results[0]);
        }
        const std::vector<uint64_t> old = memory;
        for (const Program::Write& w : program.writes) {
          memory.at(base[names[w.destination]]) = old.at(base[names[w.source]]);
        }
        base = before;
        for (const int value : region.outputs) base[value] = value;
      }
      std::vector<uint64_t> results;
      for (const int value : graph.outputs) results.push_back(read(value));
      return results;
    };
    std::vector<Partition::Step> original;
    for (int node = 0; node < count(graph.nodes); ++node) original.push_back({.node = node});
    ASSERT_EQ(simulate(partition.steps), simulate(original)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace fuser
