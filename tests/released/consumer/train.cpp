#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torchblame/torchblame.h>

#include <iostream>

int main() {
  const torchblame::DetectAnomaly watching;
  torch::nn::Linear model(4, 2);
  torch::optim::SGD optimizer(model->parameters(), 0.01);
  try {
    for (int index = 0; index < 5; ++index) {
      const torchblame::Step step(model.get(), index);
      const auto distance = (model(torch::ones({3, 4})) * (3 - index)).square().sum();
      const auto loss = torch::sqrt(distance);  // # <- blame
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
    }
  } catch (const torchblame::AnomalyError& error) {
    const torchblame::Blame& blame = error.report().blame;
    std::cout << blame.file.value_or("") << '\n' << blame.line.value_or(0) << '\n';
    std::cerr << error.what() << '\n';
    return 1;
  }
}
