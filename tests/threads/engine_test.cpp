#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "engine/requests.h"

namespace packdot {
namespace {

TEST(EngineThreads, SubmitStreamCancelAndDropAtOnce) {
  Engine engine(speaking(hybrid(16)), Device::open("cpu", {.threads = 2}),
                {.context = 128, .sequences = 4, .cache_bytes = 300'000});
  std::atomic<int> notices = 0;
  const auto client = [&](int number) {
    for (int i = 0; i < 12; ++i) {
      Request request = request_for(random_tokens(50 + 9 * number), 20, i);
      request.notify = [&] { ++notices; };
      Reply reply = engine.submit(request);
      EXPECT_TRUE(engine.status().healthy);
      if (i % 4 == 0) continue;
      const std::jthread other([&] {
        if (i % 4 == 1) reply.cancel();
      });
      Response response;
      while (!response.done && reply.wait()) response.append(reply.take());
      EXPECT_TRUE(response.tokens.size() == 20 ||
                  (i % 4 == 1 && response.reason == StopReason::Cancelled));
    }
  };
  {
    std::vector<std::jthread> clients(5);
    for (int number = 0; number < 5; ++number) clients[number] = std::jthread(client, number);
  }
  EXPECT_GE(notices, 45);
}

}  // namespace
}  // namespace packdot
