// The API of an image model. One picture fills a GPU, so requests take turns.
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "form.h"
#include "image_request.h"
#include "packdot/interrupt.h"
#include "routes.h"
#include "support.h"

namespace packdot::server {
namespace {

constexpr std::string_view kGenerations = "/v1/images/generations";
constexpr std::string_view kEdits = "/v1/images/edits";

struct ImageJob {
  ImageRequest request;
  std::function<void()> wake;
  std::atomic<bool> cancelled = false;
  /// Under the API's mutex: the body of the response, or why there is none.
  std::optional<std::string> result;
  std::optional<Refusal> refusal;
};

class ImageApi final : public Routes {
 public:
  ImageApi(ImagePipeline& pipeline, ApiOptions options, int queue)
      : Routes(std::move(options), {kGenerations, kEdits}),
        pipeline_(pipeline),
        config_(pipeline.denoiser().config()),
        most_waiting_(queue),
        worker_([this] { work(); }) {}

  ~ImageApi() override {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    arrived_.notify_one();
    worker_.join();
  }

 private:
  class Waiting final : public Responder {
   public:
    Waiting(ImageApi& api, HttpHead head, std::shared_ptr<ImageJob> job)
        : api_(api), head_(std::move(head)), job_(std::move(job)) {}

    ~Waiting() override {
      const std::scoped_lock lock(api_.mutex_);
      job_->cancelled = true;
      job_->wake = {};
      std::erase(api_.waiting_, job_);
    }

    std::optional<Output> pull() override {
      const std::scoped_lock lock(api_.mutex_);
      if (job_->refusal) return api_.refuse(head_, *job_->refusal);
      if (job_->result) return api_.stamped(head_, {.body = std::move(*job_->result)});
      return std::nullopt;
    }

   private:
    ImageApi& api_;
    HttpHead head_;
    std::shared_ptr<ImageJob> job_;
  };

  std::unique_ptr<Responder> start(const HttpHead& head, std::string_view body,
                                   std::function<void()> wake) override {
    const ImageForm form = is_form(head.content_type) ? read_image_form(head.content_type, body)
                                                      : ImageForm{std::string(body)};
    const auto job = std::make_shared<ImageJob>();
    job->request =
        read_image_request(parse_request(form.json), form.files, head.path == kEdits, config_);
    job->wake = std::move(wake);
    auto responder = std::make_unique<Waiting>(*this, head, job);
    const std::scoped_lock lock(mutex_);
    if (std::ssize(waiting_) + running_ > most_waiting_)
      throw QueueFull(fmt::format("the queue of {} requests is full", most_waiting_));
    waiting_.push_back(job);
    arrived_.notify_one();
    return responder;
  }

  bool healthy() const override { return healthy_; }

  std::string metrics_text() const override {
    const std::scoped_lock lock(mutex_);
    return metrics().text({{"requests_running", "Requests whose pictures are being made", running_},
                           {"requests_waiting", "Requests in the queue", std::ssize(waiting_)},
                           {"pictures_total", "Pictures that were made", pictures_.load()}});
  }

  void work() {
    const WarningScope quiet([](std::string_view) {});  // they could quote a request
    std::unique_lock lock(mutex_);
    while (true) {
      arrived_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
      if (stopping_) return;
      const std::shared_ptr<ImageJob> job = std::move(waiting_.front());
      waiting_.pop_front();
      running_ = 1;
      lock.unlock();
      try {
        std::string result = run(*job);
        lock.lock();
        job->result = std::move(result);
      } catch (...) {
        probe_device();
        lock.lock();
        job->refusal = current_refusal(healthy_ ? 400 : 500);
      }
      running_ = 0;
      if (job->wake) job->wake();
    }
  }

  std::string run(const ImageJob& job) {
    const InterruptScope scope([&] { check(!job.cancelled, "the client has left"); });
    const ImageRequest& request = job.request;
    DenoiseOptions options = request.options;
    options.progress = [](int /*done*/, int /*steps*/) { poll_interrupt(); };
    pipeline_.add_pictures(request.edit, options);
    pipeline_.add_negative_prompt(request.negative_prompt, options);
    const Text text = pipeline_.text(request.prompt);
    std::vector<Picture> pictures;
    for (int i = 0; i < request.count; ++i, ++options.seed, ++pictures_)
      pictures.push_back(pipeline_.generate(text, request.edit.size(), options).picture);
    return to_text(image_response(request, pictures));
  }

  void probe_device() {
    try {
      pipeline_.device().synchronize();
    } catch (const Error&) {
      healthy_ = false;
    }
  }

  ImagePipeline& pipeline_;
  DenoiserConfig config_;
  int64_t most_waiting_;
  std::atomic<bool> healthy_ = true;
  std::atomic<int64_t> pictures_ = 0;
  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::shared_ptr<ImageJob>> waiting_;
  int running_ = 0;
  bool stopping_ = false;
  std::thread worker_;
};

}  // namespace

std::unique_ptr<Handler> make_api(ImagePipeline& pipeline, ApiOptions options, int queue) {
  return std::make_unique<ImageApi>(pipeline, std::move(options), queue);
}

}  // namespace packdot::server
