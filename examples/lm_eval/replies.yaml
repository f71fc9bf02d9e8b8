# A task for lm-eval-harness, on rows of question, chosen and rejected. It counts how often the model writes the chosen reply.
task: replies
dataset_path: json
dataset_kwargs: {data_files: {test: data/test.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: chosen
generation_kwargs: {until: [], max_gen_toks: 64, do_sample: false}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
