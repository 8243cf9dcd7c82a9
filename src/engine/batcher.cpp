#include "engine/batcher.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace packdot {
namespace {

PassOutputs outputs_for(std::span<const Work> pass) {
  PassOutputs outputs;
  for (const Work& work : pass) {
    if (work.predictions > 0) (work.job->embeds() ? outputs.hidden : outputs.logits) = true;
  }
  return outputs;
}

}  // namespace

Batcher::Batcher(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options,
                 bool runs_ahead)
    : options_(options),
      decoders_(sized_decoders(checkpoint, device, options_)),
      speculator_(decoder_, std::move(decoders_.draft), options.draft),
      sampler_(device, decoder_.capacity().predictions),
      scheduler_(decoder_, options.prefix_cache),
      runs_ahead_(runs_ahead) {}

EngineStatus Batcher::status() const {
  EngineStatus status = {.healthy = !broken_,
                         .cache_bytes = options_.cache_bytes,
                         .output_tokens = output_tokens_,
                         .drafted_tokens = drafted_tokens_,
                         .accepted_tokens = accepted_tokens_};
  scheduler_.report(status);
  return status;
}

void Batcher::on_behalf_of(Job& job, const auto& act) {
  if (job.has_ended()) return;
  try {
    act();
    if (job.has_ended()) scheduler_.release(job, true);
    return;
  } catch (const NotFinite&) {
    // A kernel may have spread it to the earlier tokens of the same pass, which others could share.
    scheduler_.forget_prefixes();
    job.fail(std::current_exception());
  } catch (...) {
    job.fail(std::current_exception());
  }
  scheduler_.release(job, false);
}

void Batcher::add(std::shared_ptr<Job> job) {
  if (broken_) return job->fail(broken_);
  if (job->next_prediction == job->end) on_behalf_of(*job, [&] { job->finish(StopReason::Limit); });
  scheduler_.add(std::move(job));
}

bool Batcher::step() {
  scheduler_.for_each_job([&](Job& job) {
    on_behalf_of(job, [&] {
      if (job.is_cancelled()) job.finish(StopReason::Cancelled);
    });
  });
  Pass pass;
  try {
    if (!plan_drafts(in_flight_.work).empty()) {
      deliver(in_flight_);
      in_flight_ = {};
    }
    pass.work = scheduler_.plan();
    std::vector<Speculation> answers;
    if (in_flight_.work.empty()) answers = plan_drafts(pass.work);
    answers.empty() ? run(pass) : run_with_drafts(pass, answers);
  } catch (...) {
    abandon(pass, std::current_exception());
  }
  const EngineStatus now = status();
  return now.running + now.waiting > 0 || !in_flight_.work.empty();
}

void Batcher::run(Pass& pass) {
  launch(pass);
  deliver(in_flight_);
  in_flight_ = {};
  scheduler_.settle(pass.work);
  ask_for_results(pass);
  if (runs_ahead_) {
    in_flight_ = std::move(pass);
  } else {
    deliver(pass);
  }
}

std::vector<Speculation> Batcher::plan_drafts(std::span<const Work> pass) const {
  const auto continues = [](const Work& work) {
    return work.first >= work.job->prompt_tokens && work.end == work.first + 1 &&
           work.predictions == 1;
  };
  if (!speculator_.is_on() || !std::ranges::all_of(pass, continues)) return {};
  std::vector<Speculation> answers;
  answers.reserve(pass.size());
  for (const Work& work : pass) {
    if (work.job->cache) answers.push_back(work.job->speculation());
  }
  if (!speculator_.plan(answers)) answers.clear();
  return answers;
}

void Batcher::run_with_drafts(Pass& pass, std::span<Speculation> answers) {
  speculator_.propose(answers);
  for (size_t i = 0; i < answers.size(); ++i) {
    Work& work = pass.work[i];
    const std::vector<Token>& drafts = answers[i].drafts;
    work.job->tokens.insert(work.job->tokens.end(), drafts.begin(), drafts.end());
    work.drafts = std::ssize(drafts);
    work.end += work.drafts;
    work.predictions += work.drafts;
  }
  launch(pass);

  sampler_.clear();
  std::vector<std::optional<Verification>> verifications(pass.work.size());
  for (size_t i = 0; i < pass.work.size(); ++i) {
    const Work& work = pass.work[i];
    const int64_t rows = sampler_.rows() + work.predictions;
    on_behalf_of(*work.job,
                 [&] { verifications[i].emplace(work.job->ask_to_verify(sampler_, work.drafts)); });
    while (sampler_.rows() < rows) sampler_.add_given(0);
  }
  Draws draws = sampler_.launch(decoder_.logits());
  draws.wait();

  for (size_t i = 0; i < pass.work.size(); ++i) {
    Work& work = pass.work[i];
    on_behalf_of(*work.job, [&] {
      const int64_t accepted = work.job->receive(*verifications[i], draws, work.drafts);
      work.end -= work.drafts - accepted;
      output_tokens_ += 1 + accepted;
      drafted_tokens_ += work.drafts;
      accepted_tokens_ += accepted;
      work.job->flush();
    });
  }
  scheduler_.settle(pass.work);
}

void Batcher::launch(const Pass& pass) {
  static constexpr Token kCarried = 0;
  if (pass.work.empty()) return;
  pieces_.clear();
  for (const auto& [job, first, end, predictions, drafts] : pass.work) {
    const auto tokens = job->drawn_row >= 0
                            ? std::span(&kCarried, 1)
                            : std::span<const Token>(job->tokens).subspan(first, end - first);
    pieces_.push_back({tokens, job->cache.get(), predictions, job->drawn_row, drafts});
  }
  decoder_.launch(pieces_, outputs_for(pass.work), sampler_.drawn());
}

void Batcher::ask_for_results(Pass& pass) {
  if (pass.work.empty()) return;
  const Device& device = decoder_.device();
  const PassOutputs outputs = outputs_for(pass.work);
  if (outputs.hidden) pass.hidden = device.queue_download(decoder_.hidden());
  if (!outputs.logits) {
    // Without it, a long prompt would be queued whole before a cancellation could stop it.
    if (!outputs.hidden) pass.fence = device.queue_download(sampler_.drawn().slice_cols(0, 1));
    return;
  }
  sampler_.clear();
  for (const Work& work : pass.work) {
    Job& job = *work.job;
    for (int64_t position = work.end - work.predictions; position < work.end; ++position) {
      const int64_t row = sampler_.rows();
      if (!job.embeds()) on_behalf_of(job, [&] { job.ask(sampler_, position); });
      if (sampler_.rows() == row) sampler_.add_given(0);
      if (job.draws_at(position)) job.drawn_row = static_cast<int32_t>(row);
    }
  }
  pass.draws = sampler_.launch(decoder_.logits());
}

void Batcher::deliver(Pass& pass) {
  if (pass.fence) pass.fence();
  pass.draws.wait();
  std::vector<float> hidden;
  if (pass.hidden) {
    const std::span<const std::byte> bytes = pass.hidden();
    hidden.resize(bytes.size() / sizeof(float));
    std::memcpy(hidden.data(), bytes.data(), bytes.size());
  }
  const int64_t width = spec().width;
  int64_t row = 0;
  for (const Work& work : pass.work) {
    Job& job = *work.job;
    on_behalf_of(job, [&] {
      for (int64_t i = 0; i < work.predictions; ++i) {
        const int64_t position = work.end - work.predictions + i;
        if (job.embeds()) {
          job.receive(position, std::span(hidden).subspan((row + i) * width, width));
        } else {
          job.receive(position, pass.draws, row + i);
        }
        output_tokens_ += job.draws_at(position) ? 1 : 0;
      }
      job.flush();
    });
    row += work.predictions;
  }
}

/// The pass may have written some pages and not others, so all that have run are lost. Those that
/// wait go on, unless the device has failed for good.
void Batcher::abandon(const Pass& pass, const std::exception_ptr& error) {
  try {
    decoder_.device().synchronize();
  } catch (...) {
    broken_ = error;
  }
  for (const Work& work : pass.work) work.job->fail(error);
  for (const Work& work : std::exchange(in_flight_, {}).work) work.job->fail(error);
  scheduler_.for_each_job([&](Job& job) {
    if (broken_ || job.cache) job.fail(error);
    scheduler_.release(job, false);
  });
  scheduler_.forget_prefixes();
}

void Batcher::cancel_all() {
  const auto cancel = [&](Job& job) {
    on_behalf_of(job, [&] { job.finish(StopReason::Cancelled); });
  };
  scheduler_.for_each_job(cancel);
  for (const Work& work : in_flight_.work) cancel(*work.job);
}

}  // namespace packdot
